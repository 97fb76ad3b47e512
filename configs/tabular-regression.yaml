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
