# A linear rise, a flat part, then a straight line down to 0.
_target_: sgdstudy.schedules.Linear
lr: auto # or a number, or best
warmup: 0
hold: 0.0 # the share of the run that is flat; 0.8 gives warmup-stable-decay
horizon: auto # the step at which η reaches 0
