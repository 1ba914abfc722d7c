"""The training step, and what a run of many steps needs around it."""
