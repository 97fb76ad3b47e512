data: {source: "graphs:datasets", collate: "graphs:collate"}
model: graphs:GraphNet
task: graphs_task:KindAndDegree
train:
  epochs: 20
  batch_size: 32
  lr: 0.003
  optimizer: torch.optim:RMSprop
  optimizer_args: {momentum: 0.5}
  schedule: constant
swag: {every: 0.5}
