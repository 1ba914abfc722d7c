# Checkpoint every block, and keep its inputs on the host.
offload_activations: true
