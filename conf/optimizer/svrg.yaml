_target_: sgdstudy.optimizers.SVRG
epoch: auto # steps between full passes: 2n/b
