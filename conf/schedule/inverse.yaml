# η = lr / (1 + τ/offset)
_target_: sgdstudy.schedules.Inverse
lr: auto # or a number, or best
offset: auto # 1 if lr is a number
