_target_: sgdstudy.experiments.strongly_convex.run
problems: # A large penalty lets c/(τ+1) reach 2cμ > 1 without exploding first.
  ridge: [problem.l2=1.0]
rates: [0.4, 1.0, 2.0] # 2cμ
steps: 20000
