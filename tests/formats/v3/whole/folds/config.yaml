run:
  name: folds
  storage: .
  seed: 0
  code: null
data:
  source: visits-packed
  label: null
  input: null
  folder: null
  validation: null
  test: null
  seed: 0
  keep_apart: true
  classes: null
  image_size: null
  center_crop: 1.0
  normalize: null
  augment:
    crop: 0
    fill: mean
    flip: false
    resized_crop: false
  memory_mb: 512.0
  loader_threads: 4
model:
  name: tablenet
  args:
    hidden:
    - 4
    bins: 2
  backbone: null
  tune: head
  weights: null
  reinitialize: []
  dropout: 0.15
task: null
train:
  epochs: 20
  stop_early: true
  batch_size: 16
  optimizer: adamw
  lr: 0.005
  momentum: 0.9
  beta2: 0.95
  weight_decay: 0.05
  sgld_temperature: 1.0
  schedule: constant
  warmup_epochs: 0.0
  precision: fp32
  channels_last: false
  compile: false
  clip_norm: null
  accumulate: 1
  activation_checkpointing: false
  find_unused_parameters: false
  validate_every: 0
swag:
  start_epoch: null
  lr: null
  every: 0.25
  unit: epoch
  max_rank: 2
  chains: 2
  mode: folds
  parameters: null
  offload: false
  validate_mean: false
evaluate:
  num_samples: 4
  scale: 0.5
  diag_scale: 1.0
  rank: null
  seed: 0
  batch_size: 2048
  memory_mb: 512.0
  batchnorm_examples: 2560
  batchnorm_augment: false
  scales: []
  conformal_level: 0.9
  conformal: auto
  familiar_level: 0.99
  max_passes: null
  examples: 0
  ood: null
  shift: []
  ranks: []
  geometry: 0
distill:
  epochs: 0
  lr: null
baselines:
  methods: []
  epochs: {}
  lr: {}
  boosting: true
  ensemble_size: 5
  dropout: 0.05
  sgld_lr: null
  laplace_priors:
  - 10.0
  - 100.0
  - 1000.0
  - 10000.0
  - 100000.0
scaling:
  workers: 1
  sharding: none
  blocks: null
  min_workers: null
  device: auto
  cpus_per_worker: 1.0
  address: null
  max_failures: 3
  stall_seconds: 600.0
  wait_seconds: 300.0
checkpoint:
  every_steps: null
  keep: 2
  background: null
tracking:
  enabled: true
  uri: null
  experiment: swag-dist
  log_model: true
  register: visits
  callbacks: []
sweep: null
by_data: []
