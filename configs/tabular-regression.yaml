# A mean and a variance for any packed table. Set data.source.
#   swag-dist pack table.csv --target COLUMN --out packed
data:
  source: packed
task: regression
model:
  name: mlp
  args: {hidden: [50]}
train:
  epochs: 200
  batch_size: 32
  lr: 0.005
  weight_decay: 1e-3
  schedule: constant
  clip_norm: 5
  validate_every: 10
swag:
  start_epoch: 120
  every: 2
by_data:
  - kind: table
    set:
      model.name: tabular
      model.args.hidden: [128, 128]
      train.epochs: 100
      train.lr: 0.02
      swag.start_epoch: 50
      swag.every: 2
  - kind: table
    examples: 5000
    set:
      model.args.bins: true
      train.epochs: 24
      train.batch_size: 128
      train.weight_decay: 1e-4
      train.validate_every: 4
      swag.start_epoch: 12
      swag.every: 0.5
  - kind: table
    examples: 100000
    set:
      train.epochs: 8
      train.batch_size: 512
      train.lr: 0.05
      train.weight_decay: 1e-5
      train.validate_every: 1
      swag.start_epoch: 4
      swag.every: 0.2
      evaluate.batch_size: 4096
