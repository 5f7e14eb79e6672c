# 60000 + 10000 images of 28 x 28, 10 classes, through torchvision.
defaults: [mnist, _self_]

name: fashion_mnist
