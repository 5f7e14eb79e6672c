# η = lr / √(τ + 1)
_target_: sgdstudy.schedules.Sqrt
lr: auto # or a number, or best
