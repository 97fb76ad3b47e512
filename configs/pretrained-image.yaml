# SWAG on the last layers of a pretrained ResNet-18. Needs the extra `vision`. Set data.source.
data:
  source: packed
  image_size: 224
  normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
  augment: {flip: false}  # true helps where a mirror image has the same class
model:
  name: torchvision.models:resnet18
  args: {num_classes: 2}  # as many as the data has
  weights: resnet18.safetensors  # model.safetensors of huggingface.co/timm/resnet18.a1_in1k
  reinitialize: [fc]
train:
  epochs: 12
  batch_size: 16
  lr: 0.01
  schedule: constant
swag:
  start_epoch: 2
  parameters: [layer4.1, fc]
evaluate:
  batch_size: 64
  batchnorm_examples: 512
