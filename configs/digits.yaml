# A quick check of Ray: scikit-learn's digits on 2 workers, with no download.
data:
  source: digits
  validation: 300
  test: 300
model:
  name: mlp
  args: {hidden: [64]}
train:
  epochs: 30
  batch_size: 32
  lr: 0.1
  weight_decay: 1e-3
swag:
  start_epoch: 10
  lr: 0.05
scaling:
  workers: 2
  device: cpu
