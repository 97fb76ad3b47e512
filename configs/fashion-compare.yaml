# The MLP recipe against every baseline that needs no extra.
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
baselines:
  methods: [sgd, mc_dropout, swa_dropout, sgld, sgd_iterates, deep_ensemble]
  ensemble_size: 3
evaluate:
  ranks: [0, 2, 5, 10, 20]
  shift: [0.25, 0.5]
  geometry: 3
