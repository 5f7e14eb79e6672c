_target_: sgdstudy.experiments.divergence.run
problems: {ridge: []}
fractions: [0.5, 0.9, 1.1, 1.5]
batch: 64
steps: 1000
