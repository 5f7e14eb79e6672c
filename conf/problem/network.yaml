# Your own nn.Module: problem=network problem.module._target_=my_package.MyNet
defaults:
  - override /data@_global_.data: digits

_target_: sgdstudy.Network
module:
  _target_: ???
loss:
  _target_: torch.nn.CrossEntropyLoss
classify: true # whether the target column holds classes
l2: 0.0
f_star: 0.0
init_seed: 0
