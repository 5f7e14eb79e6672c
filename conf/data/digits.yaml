# 1797 images of 8 x 8, 10 classes. Ships with scikit-learn.
defaults: [_common, _self_]

name: digits
