# A small U-Net for packed images and masks. Set data.source.
#   swag-dist pack FOLDER --task segmentation --out packed
data:
  source: packed
  augment: {crop: 8}  # add flip: true unless classes differ by left and right
task: segmentation
model:
  name: unet
train:
  epochs: 40
  batch_size: 8
  lr: 0.05
  weight_decay: 5e-4
  validate_every: 5
swag:
  start_epoch: 30
  every: 0.5
  lr: 0.02
evaluate:
  num_samples: 10
  batch_size: 8
  batchnorm_examples: 128
  scales: []
