# FSDP2, with parameters, gradients and optimizer state on the host.
shard: fsdp
offload_params: true
