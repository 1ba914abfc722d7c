"""Replays one step to say where a fault is, and what would cure it."""
