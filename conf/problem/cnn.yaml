defaults:
  - override /data@_global_.data: digits

_target_: sgdstudy.CNN
hidden: [16, 32] # the channels of each convolution
activation: tanh # gelu, silu, sigmoid or relu
l2: 0.0
f_star: 0.0 # a lower bound on the loss, which gaps are measured from
init_seed: 0
