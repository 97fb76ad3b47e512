# Fine-tunes LoRA adapters on a pretrained model, from a trained head. `swag-dist fit model.tune=adapters` uses it.
data:
  source: packed
model:
  name: head
  backbone: auto
  tune: adapters
train:
  epochs: 6
  batch_size: 16
  optimizer: adamw
  lr: 2e-4
  weight_decay: 0.01
  schedule: constant
  clip_norm: 1
swag:
  start_epoch: 2
  every: 0.2
  max_rank: 10
evaluate:
  batch_size: 32
  num_samples: 10
  scales: []
by_data:
  - examples: 5000
    set: {train.epochs: 3, train.batch_size: 32, swag.start_epoch: 1, swag.every: 0.1}
