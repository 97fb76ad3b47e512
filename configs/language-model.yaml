# Fine-tunes the Hugging Face causal model that the text was packed for. Needs the extra `text`.
#   swag-dist pack input.txt --task language_model --tokenizer distilbert/distilgpt2 --out packed
# For SWAG on all weights instead of LoRA adapters: model.args.lora_rank=0 train.lr=1e-4.
# For a model that doesn't fit on one GPU: scaling.sharding=fsdp scaling.workers=8.
data:
  source: packed
task: language_model
model:
  name: language
  args: {lora_rank: 8}
train:
  epochs: 2
  batch_size: 8
  optimizer: adamw
  lr: 2e-3
  weight_decay: 0.01
  schedule: constant
  clip_norm: 1
swag:
  start_epoch: 1
  every: 0.1
  max_rank: 10
evaluate:
  num_samples: 5
  scales: []
  memory_mb: 2048
tracking:
  log_model: false
