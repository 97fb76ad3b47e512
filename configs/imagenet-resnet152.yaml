# The paper's pretrained ResNet-152 on ImageNet. Needs the packed images and the weights.
#   swag-dist pack ILSVRC/train --test ILSVRC/val --validation-size 10000 --out imagenet
# The weights have seen ILSVRC/train, so the run calibrates on 10,000 images of ILSVRC/val, and tests on the rest.
data:
  source: imagenet
  image_size: 224
  center_crop: 0.875  # as if resized to 256 and then cropped
  normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
  augment: {resized_crop: true, flip: true}
  memory_mb: 4096
  loader_threads: 8
model:
  name: resnet152
  weights: resnet152.pth  # torchvision's state dict
train:
  epochs: 10
  batch_size: 256
  lr: 1e-3
  momentum: 0.9
  weight_decay: 1e-4
  schedule: constant
swag:
  start_epoch: 0
  every: 0.25
  max_rank: 20
evaluate:
  batch_size: 128
  batchnorm_examples: 128000  # a tenth, as in the authors' code
  batchnorm_augment: true
scaling:
  workers: 8
  cpus_per_worker: 8
