"""Finds the smallest change that makes a failed trial train, and proves it."""
