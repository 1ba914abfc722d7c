# fairscale's OSS with ShardedDataParallel: each rank keeps a part of the optimizer's state.
backend: fairscale
shard: oss
