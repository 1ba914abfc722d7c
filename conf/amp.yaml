# Which precision trains each model stably?
sweep:
  recipe: [seq2seq, wav2vec2, conformer, clip, xlnet]
  precision: [fp32, bf16-mixed, fp16-mixed, bf16-true]
  wrap: [none]
  seed: [0]
train:
  steps: 60
  lr: 1.0e-3
  warmup_steps: 5
  clip_norm: 1.0
data:
  path: null  # each recipe's embedded data
