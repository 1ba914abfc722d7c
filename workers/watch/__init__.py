"""Follows a run, whoever's loop it is: has its probes look, and says what they did not see."""
