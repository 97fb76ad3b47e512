# A small network for a packed folder of images. Set data.source.
#   swag-dist pack photos --out packed
data:
  source: packed
  image_size: 32
  augment: {crop: 2, flip: true}
model: cnn
train:
  epochs: 30
  batch_size: 32
  lr: 0.01
  weight_decay: 5e-4
