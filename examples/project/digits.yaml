# A small project's own data, model, task, optimizer and schedule. In this folder: swag-dist train digits.yaml
data:
  source: lab.data:load
  args: {shift: 0.3}
model: lab.models:build
task: {name: "lab.task:Smoothed", args: {smoothing: 0.05}}
train:
  epochs: 30
  batch_size: 32
  optimizer: lab.optim:build
  optimizer_args: {weight_decay: 0.05}
  lr: 0.01
  schedule: lab.optim:one_cycle
swag: {start_epoch: 20, every: 0.5}
