# Fine-tunes a Hugging Face model on token ids that you have made yourself, as text_classifier.py does.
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
