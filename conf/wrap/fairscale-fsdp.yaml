# fairscale's FullyShardedDataParallel, with each block as a unit.
backend: fairscale
shard: fsdp
