# CIFAR-100's first 20 classes with four convolutions, in 80 epochs. The other classes are out of domain.
#   swag-dist pack CIFAR-100 --validation-size 5000 --out cifar100-packed
data:
  source: cifar100-packed
  classes: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19]
  augment: {crop: 4, flip: true}
model: convnet
train:
  epochs: 80
  batch_size: 128
  lr: 0.2
  weight_decay: 5e-4
  schedule: constant
  channels_last: true
swag:
  start_epoch: 48
  every: 0.5
evaluate:
  num_samples: 10
  scales: [0.1, 0.25]
  batchnorm_augment: true
