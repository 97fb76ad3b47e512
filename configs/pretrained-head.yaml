# A head on the frozen features of a pretrained model, for packed images or text. `swag-dist fit` uses it.
data:
  source: packed
model:
  name: head
  backbone: auto
  dropout: 0.3
train:
  epochs: 250  # at most. To train for exactly so many, turn stop_early off.
  stop_early: true
  batch_size: 4
  optimizer: adamw
  lr: 0.002
  beta2: 0.95
  weight_decay: 0.3
  schedule: constant
  validate_every: 0
swag:
  mode: folds
  every: 0.25
  max_rank: 10
evaluate:
  num_samples: 30
  scales: []
  batch_size: 2048
by_data:
  - {examples: 40, set: {train.batch_size: 16}}
  - {examples: 200, set: {train.batch_size: 64}}
  - {examples: 1000, set: {train.epochs: 120}}
  - {examples: 3000, set: {train.batch_size: 128, train.epochs: 56}}
  - {examples: 10000, set: {train.batch_size: 256, train.epochs: 40}}
  - examples: 100000  # a validation split then costs less than folds
    set: {train.batch_size: 1024, train.epochs: 14, swag.mode: forked, swag.chains: 1}
