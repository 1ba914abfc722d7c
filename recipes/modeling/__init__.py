"""What several recipes share: model options, pretrained weights, losses and metrics."""
