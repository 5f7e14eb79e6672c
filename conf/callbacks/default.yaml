# Leave a meter out with ~callbacks.NAME, and add any Lightning callback as +callbacks.NAME._target_=...
gradient_norm:
  _target_: sgdstudy.callbacks.GradientNorm
gradient_variance:
  _target_: sgdstudy.callbacks.GradientVariance
suboptimality:
  _target_: sgdstudy.callbacks.Suboptimality
