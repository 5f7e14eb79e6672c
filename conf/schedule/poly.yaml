# η = lr / (τ + 1)^power
_target_: sgdstudy.schedules.Poly
lr: auto
power: 0.75
