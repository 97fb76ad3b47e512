# Fine-tunes a Hugging Face model, with SWAG on LoRA adapters. Needs the extra `text`.
#   swag-dist pack reviews.csv --text text --target label --out packed \
#       --tokenizer sentence-transformers/all-MiniLM-L6-v2
data:
  source: packed
model: text
train:
  epochs: 8
  batch_size: 32
  optimizer: adamw
  lr: 2e-3
  weight_decay: 0.01
  schedule: constant
  clip_norm: 1
swag:
  start_epoch: 3
  every: 0.25
evaluate:
  batch_size: 64
  num_samples: 10
  scales: []
by_data:
  - examples: 5000
    set:
      train.epochs: 3
      swag.start_epoch: 1
      swag.every: 0.1
