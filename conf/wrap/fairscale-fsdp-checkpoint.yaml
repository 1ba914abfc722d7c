# fairscale's FSDP, with every block recomputed inside its unit.
backend: fairscale
shard: fsdp
checkpoint: true
