# The paper's VGG-16 on CIFAR100. Set data.folder to the unpacked binary version.
data:
  source: cifar100
  validation: 5000
  normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
  augment: {crop: 4, fill: black, flip: true}
model: vgg16
train:
  epochs: 300
  batch_size: 128
  lr: 0.05
  momentum: 0.9
  weight_decay: 5e-4
  schedule: paper
swag:
  start_epoch: 160  # the first collection is at the end of epoch 161
  lr: 0.01
  max_rank: 20
baselines:
  methods: [sgd]
