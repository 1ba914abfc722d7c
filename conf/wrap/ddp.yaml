# A whole model on each rank.
shard: ddp
