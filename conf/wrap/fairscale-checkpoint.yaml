# fairscale's checkpoint_wrapper on every block.
backend: fairscale
checkpoint: true
