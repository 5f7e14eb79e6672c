_target_: sgdstudy.experiments.remedies.run
problems: {logistic: []}
optimizers: [sgd, momentum, adam, svrg]
passes: 100
batch: 16
seeds: 8
