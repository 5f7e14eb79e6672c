_target_: sgdstudy.experiments.staged.run
problems:
  logistic: [problem.l2=0.01]
  ridge: [problem.l2=0.01]
steps: 40000
