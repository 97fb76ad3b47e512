# A first run: reading handwritten digits from only 100 labelled ones, with no download.
data:
  source: digits
  validation: 500
  test: 1197
model:
  name: convnet
  args: {channels: [24, 48]}
train:
  epochs: 60
  batch_size: 20
  lr: 0.3
  weight_decay: 5e-3
  schedule: constant
  validate_every: 10
swag:
  chains: 4
  mode: independent
  start_epoch: 30
  every: 1.5
evaluate:
  num_samples: 12
  examples: 3
baselines:  # the best of ten settings on validation data; it overfits with more epochs
  methods: [sgd]
  epochs: {sgd: 30}
scaling:
  device: cpu
