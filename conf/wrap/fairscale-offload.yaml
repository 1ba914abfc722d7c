# fairscale's checkpoint_wrapper, with each block's inputs on the host.
backend: fairscale
offload_activations: true
