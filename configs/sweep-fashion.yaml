# 144 combinations on Fashion-MNIST from 3 trainings, two of which share their burn-in.
data:
  source: fashion-mnist
  validation: 5000
model:
  name: mlp
  args: {hidden: [256, 256]}
train:
  epochs: 40
  batch_size: 128
  lr: 0.1
  weight_decay: 1e-4
swag:
  start_epoch: 20
  lr: 0.05
scaling:
  workers: 2
sweep:
  space:
    train.schedule: [paper, cosine, cyclical]
    swag.max_rank: [2, 5, 10, 20]
    evaluate.num_samples: [5, 10, 30]
    evaluate.scale: [0.1, 0.25, 0.5, 1.0]  # 1 / (K − 1) inflates the variance at small K
