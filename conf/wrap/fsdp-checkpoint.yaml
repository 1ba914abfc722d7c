# FSDP2, with every block recomputed inside its unit.
shard: fsdp
checkpoint: true
