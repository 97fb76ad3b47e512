data: {source: "images:datasets"}
model: images:build_model
task: {name: "images_task:Mixed", args: {alpha: 0.2}}
train:
  epochs: 16
  batch_size: 32
  lr: 0.01
  optimizer: images:build_optimizer
  schedule: images:build_scheduler
swag: {start_epoch: 10, every: 0.25}
