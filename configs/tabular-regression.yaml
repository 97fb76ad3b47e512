# The distribution of a number, for any packed table. `swag-dist fit` uses it.
data:
  source: packed
task: regression
model: tablenet
train:
  epochs: 250  # at most. To train for exactly so many, turn stop_early off.
  stop_early: true
  batch_size: 4
  optimizer: adamw
  lr: 0.01
  beta2: 0.95
  weight_decay: 0.2
  schedule: constant
  validate_every: 0
swag:
  mode: folds
  every: 0.25
  max_rank: 10
evaluate:
  num_samples: 10
  scales: []
  batch_size: 512
baselines:
  boosting: true
by_data:
  - examples: 0
    set:
      model.args.hidden: [64, 64, 64]
      model.args.members: 8
      model.args.embedding_scale: 2
      model.args.category_dropout: 0.2
  - {examples: 40, set: {train.batch_size: 16}}
  - {examples: 200, set: {train.batch_size: 64, train.lr: 0.02}}
  - {examples: 500, set: {model.args.members: 4, train.weight_decay: 0.05}}
  - examples: 1000  # Muon's iterates lie far apart, and wide draws would blur the chains' mixture
    set: {train.epochs: 120, train.optimizer: muon, evaluate.scale: 0.15}
  - {examples: 3000, set: {train.batch_size: 128, train.epochs: 60}}
  - examples: 10000
    set:
      train.batch_size: 256
      train.epochs: 42
      model.args.hidden: [96, 96, 96]
      model.args.members: 2
      model.args.bins: 48
  - {examples: 50000, set: {train.batch_size: 512, train.epochs: 40}}
  - examples: 100000  # a validation split then costs less than folds
    set:
      train.batch_size: 1024
      train.epochs: 14
      model.args.hidden: [128, 128, 128]
      swag.mode: forked
      swag.chains: 1
