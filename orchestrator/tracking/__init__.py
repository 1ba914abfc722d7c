"""W&B, TensorBoard and MLflow, as views of the sweep folder. See docs/wandb.md and docs/trackers.md."""
