# Fashion-MNIST with a 784-256-256-10 network, on 2 DDP workers.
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
