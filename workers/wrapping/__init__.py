"""Checkpointing, offloading and sharding, applied from outside a model."""
