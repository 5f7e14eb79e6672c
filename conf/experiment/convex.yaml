_target_: sgdstudy.experiments.convex.run
problems: {} # a built-in ridge problem with curvature on many scales
powers: [0.0, 0.25, 0.5, 0.75, 1.0]
steps: 100000
batch: 4
