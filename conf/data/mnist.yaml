# 60000 + 10000 images of 28 x 28, 10 classes, through torchvision.
defaults: [_common, _self_]

name: mnist
root: datasets # holds the files, or receives the download
