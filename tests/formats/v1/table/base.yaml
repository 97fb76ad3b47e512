run: {storage: .}
data: {source: houses-packed}
model: {name: mlp, args: {hidden: [4]}}
train: {epochs: 6, batch_size: 16, lr: 0.01, schedule: constant}
swag: {start_epoch: 2, max_rank: 2}
evaluate: {num_samples: 4, scales: [1.0]}
scaling: {device: cpu}
