_target_: sgdstudy.optimizers.Adam
beta1: 0.9
beta2: 0.999
eps: 1.0e-8
