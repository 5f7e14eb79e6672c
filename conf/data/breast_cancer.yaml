# 569 rows, 30 features, 2 classes. Ships with scikit-learn.
defaults: [_common, _self_]

name: breast_cancer
