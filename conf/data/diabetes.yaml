# 442 rows, 10 features, a real target. Ships with scikit-learn.
defaults: [_common, _self_]

name: diabetes
