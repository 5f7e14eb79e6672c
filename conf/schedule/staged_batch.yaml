# The batch doubles at the end of each stage, up to n.
_target_: sgdstudy.schedules.StagedBatch
lr: auto # or a number, or best
stages: auto # or lengths, as in [1000,2000]
