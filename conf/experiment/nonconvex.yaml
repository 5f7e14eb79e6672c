_target_: sgdstudy.experiments.nonconvex.run
problems: {mlp: [], cnn: []}
powers: [0.0, 0.5, 0.75, 1.0, 1.5]
steps: 2000
looped_steps: 300 # for the CNN and your own module, which are slower
seeds: 4
