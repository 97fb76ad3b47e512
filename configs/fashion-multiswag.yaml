# The MLP as 3 short, independent chains, mixed by MultiSWAG. They take turns on one worker, or set scaling.workers=3.
data:
  source: fashion-mnist
  validation: 5000
model:
  name: mlp
  args: {hidden: [256, 256]}
train:
  epochs: 16
  batch_size: 128
  lr: 0.025
  momentum: 0.9
  weight_decay: 1e-4
  schedule: constant
swag:
  start_epoch: 8
  every: 0.4
  max_rank: 20
  chains: 3
  mode: independent
