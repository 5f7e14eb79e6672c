_target_: sgdstudy.experiments.remedies.run
problems: {logistic: []}
optimizers: [sgd, momentum, adam, svrg]
grid: [0.06, 0.25, 1.0, 4.0, 16.0] # multiples of the automatic step
passes: 100
batch: 16
seeds: 8
