# 50000 + 10000 colour images of 32 x 32, 10 classes, through torchvision.
defaults: [mnist, _self_]

name: cifar10
