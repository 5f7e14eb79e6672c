# The step halves at the end of each stage.
_target_: sgdstudy.schedules.Staged
lr: auto # or a number, or best
stages: auto # or lengths, as in [1000,2000]
