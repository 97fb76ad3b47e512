# Fashion-MNIST with a small convolutional network and BatchNorm.
data:
  source: fashion-mnist
  validation: 5000
model:
  name: cnn
  args: {channels: [16, 32], hidden: 128}
train:
  epochs: 20
  batch_size: 128
  lr: 0.05
  weight_decay: 1e-4
  schedule: constant
  warmup_epochs: 1
swag:
  start_epoch: 8
evaluate:
  batch_size: 128
scaling:
  workers: 2
