# Does a speech decoder need its frozen T5 text encoder in fp32?
sweep:
  recipe: [tts]
  precision: [fp16-mixed, bf16-mixed]
  fp32_modules: [[], [text_encoder]]
train:
  steps: 60
  lr: 1.0e-3
  warmup_steps: 5
  clip_norm: 1.0
