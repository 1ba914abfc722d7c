"""Measurements taken while a trial trains."""
