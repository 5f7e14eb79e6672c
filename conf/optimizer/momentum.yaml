_target_: sgdstudy.optimizers.Momentum
momentum: 0.9
