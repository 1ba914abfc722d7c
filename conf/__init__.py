"""Sweeps and wrap presets. Hydra finds them here as `pkg://orchestrator.conf`."""
