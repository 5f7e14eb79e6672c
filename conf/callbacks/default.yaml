# Add any Lightning callback as +callbacks.NAME._target_=...
gradient_norm:
  _target_: sgdstudy.callbacks.GradientNorm
gradient_variance:
  _target_: sgdstudy.callbacks.GradientVariance
suboptimality:
  _target_: sgdstudy.callbacks.Suboptimality
  f_star: ${oc.select:problem.f_star,0.0}
