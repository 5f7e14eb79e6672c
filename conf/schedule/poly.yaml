# η = lr / (τ + 1)^power
_target_: sgdstudy.schedules.Poly
lr: auto # or a number, or best
power: 0.75
