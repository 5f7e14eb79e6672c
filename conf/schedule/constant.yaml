# η = lr
_target_: sgdstudy.schedules.Constant
lr: auto # or a number, or best
