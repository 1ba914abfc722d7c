# Every list under `sweep` is an axis. So is any dotted key, such as train.lr: [1.0e-3, 1.0e-2].
sweep:
  recipe: [my_model.py]
  precision: [fp32, bf16-mixed, fp16-mixed, bf16-true]
  wrap: [none, checkpoint]
  seed: [0]
train:
  steps: 60
  lr: 1.0e-3
