# torch's FSDP2, with each block as a unit.
shard: fsdp
