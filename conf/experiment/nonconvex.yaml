_target_: sgdstudy.experiments.nonconvex.run
problems: {mlp: [], cnn: []}
powers: [0.0, 0.5, 0.75, 1.0, 1.5]
steps: 2000
looped_steps: 300 # for networks whose seeds run one at a time, such as the CNN
seeds: 4
