# The paper's WideResNet-28-10 on CIFAR10. Set data.folder to the unpacked binary version.
data:
  source: cifar10
  validation: 5000
  normalize: {mean: [0.4914, 0.4822, 0.4465], std: [0.2023, 0.1994, 0.2010]}
  augment: {crop: 4, fill: black, flip: true}
model:
  name: wideresnet28x10
  args: {as_paper: true}
train:
  epochs: 300
  batch_size: 128
  lr: 0.1
  momentum: 0.9
  weight_decay: 5e-4
  schedule: paper
swag:
  start_epoch: 160  # the first collection is at the end of epoch 161
  lr: 0.05
  max_rank: 20
evaluate:
  batchnorm_examples: 50000  # all
  batchnorm_augment: true
baselines:
  methods: [sgd]
