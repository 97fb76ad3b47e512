# Out of domain: the MLP recipe on five of Fashion-MNIST's classes, tested on all ten.
data:
  source: fashion-mnist
  validation: 5000
  classes: [0, 1, 2, 5, 7]
train:
  epochs: 40
  lr: 0.05
  schedule: constant
swag:
  start_epoch: 20
baselines:
  methods: [sgd]
scaling:
  workers: 2
