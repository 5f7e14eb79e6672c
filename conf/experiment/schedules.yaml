_target_: sgdstudy.experiments.schedules.run
problems: {logistic: []}
batch: 64
steps: 2000
seeds: 128
