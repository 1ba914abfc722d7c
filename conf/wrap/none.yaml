# The model as it is.
shard: none
