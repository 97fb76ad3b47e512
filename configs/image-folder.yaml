# A small network for a packed folder of images. Set data.source.
#   swag-dist pack photos --out packed
data:
  source: packed
  image_size: 32
model: cnn
train:
  epochs: 30
  batch_size: 32
  lr: 0.01
  weight_decay: 5e-4
by_data:
  - task: classification  # a shift keeps a class, but would falsify a position
    set: {data.augment.crop: 2}  # add data.augment.flip where a mirror image has the same class
