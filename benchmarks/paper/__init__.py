"""The paper's figures for VGG-16 on CIFAR, on one GPU."""
