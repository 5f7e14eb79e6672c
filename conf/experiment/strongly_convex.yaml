_target_: sgdstudy.experiments.strongly_convex.run
problems: # Well conditioned, so that c/(τ+1) can reach 2cμ > 1 without exploding first.
  ridge: [data=synthetic, data.d=3, data.condition=3]
rates: [0.4, 1.0, 2.0] # 2cμ
steps: 20000
