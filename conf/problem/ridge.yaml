defaults:
  - override /data@_global_.data: diabetes

_target_: sgdstudy.Ridge
l2: 0.1
initial: null # the start: a list, or one number for every weight; 0 by default
