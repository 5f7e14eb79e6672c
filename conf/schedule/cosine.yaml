# A linear rise, then half a cosine down to 0.
_target_: sgdstudy.schedules.Cosine
lr: auto # or a number, or best
warmup: 0
horizon: auto # the step at which η reaches 0
