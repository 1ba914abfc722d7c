"""What the recipes for models of raw audio share: CTC and masked contrastive pre-training."""
