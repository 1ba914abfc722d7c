"""Weights & Biases, as a view of the sweep folder. docs/wandb.md describes what is sent."""
