_target_: sgdstudy.experiments.batch_rate.run
problems: {} # a built-in ridge problem with curvature on many scales
batches: [1, 2, 4, 8, 16, 64, 256, 1024, 4096]
steps: 10000
