_target_: sgdstudy.experiments.batch_variance.run
problems: # each with its overrides
  logistic: []
  ridge: []
  mlp: [data.rows=2048]
  cnn: [data.rows=2048]
steps: 200
largest_batch: 256
