"""Readers for the data people have, the embedded defaults, and what turns examples into batches."""
