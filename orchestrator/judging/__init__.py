"""Verdicts, metrics and recommendations: pure functions of what the workers measured."""
