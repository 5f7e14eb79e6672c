defaults:
  - override /data@_global_.data: diabetes

_target_: sgdstudy.Ridge
l2: 0.1
