_target_: sgdstudy.experiments.shuffling.run
problems: {ridge: [], logistic: []}
batch: 16
factors: [2, 4, 8, 16]
seeds: 64
