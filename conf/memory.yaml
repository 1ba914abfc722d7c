# How much memory do checkpointing and offloading save on one device?
sweep:
  recipe: [seq2seq, wav2vec2, conformer, clip, xlnet]
  precision: [fp32, bf16-mixed]
  wrap: [none, checkpoint, offload]
train:
  steps: 20
  lr: 1.0e-3
  warmup_steps: 5
  clip_norm: 1.0
