# A first sweep: 2 schedules, 3 ranks, 3 sample counts and 2 scales, from 2 trainings.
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
  lr: 0.2
  weight_decay: 3e-3
swag:
  start_epoch: 10
  lr: 0.1
scaling:
  workers: 2
  device: cpu
sweep:
  space:
    train.schedule: [paper, cyclical]
    swag.max_rank: [2, 5, 20]
    evaluate.num_samples: [5, 10, 30]
    evaluate.scale: [0.25, 0.5]
