_target_: sgdstudy.optimizers.SGD
