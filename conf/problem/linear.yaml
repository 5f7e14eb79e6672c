# Your own convex loss of z = x·θ: problem=linear problem.loss._target_=my_package.my_loss problem.curvature=1
defaults:
  - override /data@_global_.data: diabetes

_target_: sgdstudy.LinearModel
loss:
  _target_: ???
  _partial_: true
curvature: ??? # a bound on the loss's second derivative in z
classify: false # true turns the target's labels into 0, 1, ...
l2: 0.1
initial: null # the start: a list, or one number for every weight; 0 by default
