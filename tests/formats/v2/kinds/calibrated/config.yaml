data:
  source: your own loop
task: null
swag:
  max_rank: 2
  chains: 1
  mode: forked
evaluate:
  num_samples: 3
  scale: 0.5
  diag_scale: 1.0
  rank: null
  seed: 0
  batch_size: 80
  memory_mb: 512.0
  batchnorm_examples: 2560
  batchnorm_augment: false
  scales: []
  conformal_level: 0.9
  conformal: marginal
  max_passes: null
  examples: 0
  ood: null
  shift: []
  ranks: []
  geometry: 0
tracking:
  enabled: false
