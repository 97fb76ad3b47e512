# The MLP recipe as 2 chains that fork after a shared burn-in.
data:
  source: fashion-mnist
  validation: 5000
model:
  name: mlp
  args: {hidden: [256, 256]}
train:
  epochs: 40
  batch_size: 128
  lr: 0.05
  momentum: 0.9
  weight_decay: 1e-4
  schedule: constant
scaling:
  workers: 2
swag:
  start_epoch: 20
  max_rank: 20
  chains: 2
  mode: forked
