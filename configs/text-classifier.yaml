# Fine-tunes a Hugging Face model, with SWAG on LoRA adapters. Needs the extra `text`.
#   swag-dist pack reviews.csv --text text --target label --out packed \
#       --tokenizer sentence-transformers/all-MiniLM-L6-v2
# Text that was packed like that gets the settings under by_data. The others are for token ids that you
# have made yourself, as text_classifier.py does.
data:
  source: packed
model:
  name: text_classifier:build  # the file beside this one
  args: {checkpoint: sentence-transformers/all-MiniLM-L6-v2}
train:
  epochs: 8
  batch_size: 16
  optimizer: adamw
  lr: 3e-4
  weight_decay: 0.01
  schedule: constant
swag:
  start_epoch: 0
  every: 0.5
  parameters: ["*.layer.5", "*.pooler", classifier]
evaluate:
  batch_size: 64
by_data:
  - kind: text
    set:
      model.name: text
      model.args: {}
      train.epochs: 8
      train.batch_size: 32
      train.lr: 2e-3
      train.clip_norm: 1
      swag.start_epoch: 3
      swag.every: 0.25
      swag.parameters: null
      evaluate.num_samples: 10
      evaluate.scales: []
  - kind: text
    examples: 5000
    set:
      train.epochs: 3
      swag.start_epoch: 1
      swag.every: 0.1
