# What does sharding over two ranks save, and does it leave the gradients alone?
sweep:
  recipe: [seq2seq, clip]
  precision: [fp32, bf16-mixed]
  wrap: [ddp, fsdp, fsdp-checkpoint, fsdp-offload, fairscale-oss, fairscale-fsdp]
world_size: 2
train:
  steps: 20
  lr: 1.0e-3
  warmup_steps: 5
  clip_norm: 1.0
