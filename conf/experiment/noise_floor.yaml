_target_: sgdstudy.experiments.noise_floor.run
problems: {ridge: [], logistic: []}
batch: 8
factors: [1, 2, 4, 8]
