"""Runs jobs on Ray: each reserves its CPUs or GPUs, and is a fresh process with a time limit."""
