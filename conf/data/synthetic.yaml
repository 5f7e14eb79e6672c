# Random features, and targets from a planted linear or logistic model.
defaults: [_common, _self_]

name: synthetic
n: 4096 # rows
d: 64 # features
condition: 10.0 # largest over smallest eigenvalue of X'X/n
noise: 1.0 # scale of the noise on a signal of scale 2; 0 gives an exact fit
