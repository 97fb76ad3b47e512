# Class probabilities, or those of several labels, for any packed table. Set data.source.
#   swag-dist pack table.csv --target COLUMN --out packed
data:
  source: packed
model:
  name: tabular
train:
  epochs: 100
  batch_size: 32
  lr: 0.02
  weight_decay: 1e-3
  schedule: constant
  clip_norm: 5
  validate_every: 10
swag:
  start_epoch: 50
  every: 2
by_data:
  - kind: table
    examples: 5000
    set: {model.args.bins: true}
  - examples: 5000
    set:
      train.epochs: 24
      train.batch_size: 128
      train.weight_decay: 1e-4
      train.validate_every: 4
      swag.start_epoch: 12
      swag.every: 0.5
  - examples: 100000
    set:
      train.epochs: 8
      train.batch_size: 512
      train.lr: 0.05
      train.weight_decay: 1e-5
      train.validate_every: 1
      swag.start_epoch: 4
      swag.every: 0.2
      evaluate.batch_size: 4096
