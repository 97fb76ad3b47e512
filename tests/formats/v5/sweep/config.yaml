run:
  name: sweep
  storage: .
  seed: 0
  code: code
data:
  source: tiny:load
  args: {}
  collate: tiny:collate
  transform: null
  label: null
  input: null
  folder: code
  validation: null
  test: null
  seed: 0
  keep_apart: true
  validation_unseen: false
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
  name: tiny:build
  args: {}
  backbone: null
  tune: head
  weights: null
  reinitialize: []
  dropout: null
task:
  name: tiny:Penalised
  args:
    weight: 0.01
train:
  epochs: 4
  stop_early: false
  batch_size: 8
  optimizer: torch.optim:NAdam
  optimizer_args: {}
  lr: 0.05
  momentum: 0.9
  beta2: 0.999
  weight_decay: 0.0001
  sgld_temperature: 1.0
  schedule: tiny:schedule
  warmup_epochs: 0.0
  precision: fp32
  channels_last: false
  compile: false
  clip_norm: null
  accumulate: 1
  activation_checkpointing: false
  find_unused_parameters: false
  validate_every: 1
swag:
  start_epoch: null
  lr: null
  every: 1.0
  unit: epoch
  max_rank: 2
  chains: 1
  mode: forked
  parameters: null
  offload: false
  validate_mean: false
evaluate:
  num_samples: 3
  scale: 0.5
  diag_scale: 1.0
  rank: null
  seed: 0
  batch_size: 512
  memory_mb: 512.0
  batchnorm_examples: 2560
  batchnorm_augment: false
  scales: []
  conformal_level: 0.9
  conformal: auto
  familiar_level: null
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
  boosting: false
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
  device: cpu
  cpus_per_worker: 1.0
  address: null
  max_failures: 3
  stall_seconds: 600.0
  wait_seconds: 300.0
checkpoint:
  every_steps: 1
  keep: 2
  background: null
tracking:
  enabled: false
  uri: null
  experiment: swag-dist
  log_model: true
  register: null
  callbacks: []
sweep:
  space:
    task.args.weight:
    - 0.0
    - 1.0
  recipes: []
  search: grid
  trials: null
  asha: false
  grace_epochs: 2
  reduction_factor: 3
  max_concurrent: null
  tolerance: 0.005
  metric: brier
  mode: min
by_data: []
