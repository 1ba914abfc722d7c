# Recompute every block in backward.
checkpoint: true
