_target_: sgdstudy.experiments.saddle.run
problems: null # always x²/2 + cos y
lr: 0.05
noise: 1.0e-6
steps: 400
seeds: 1024
