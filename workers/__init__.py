"""The training core: one trial from a JSON spec. Private; never imports Ray, Hydra or wandb."""
