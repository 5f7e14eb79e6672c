# η = lr / (1 + τ/offset)
_target_: sgdstudy.schedules.Inverse
lr: auto
offset: auto # 1 if lr is given
