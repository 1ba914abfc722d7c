"""What a step would cost in memory and work, from a trace on tensors that have no storage."""
