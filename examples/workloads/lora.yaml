data: {source: "lora:datasets", collate: "lora:collate"}
model: lora:build_model
train:
  epochs: 3
  batch_size: 8
  lr: 0.002
  clip_norm: 1.0
  optimizer: torch.optim:AdamW
  schedule: lora:build_scheduler
swag: {start_epoch: 2, every: 0.1, max_rank: 5}
evaluate: {num_samples: 10}
