defaults:
  - _self_
  - experiment: null # all of them

device: auto
seed: 0

hydra:
  run:
    dir: outputs/${folder_name:reproduce,${oc.select:hydra.runtime.choices.experiment,all}}
  help:
    app_name: sgdstudy
    template: |
      Reproduce the classical results on SGD, and say whether the measurements agree.

        python scripts/reproduce.py                              every experiment
        python scripts/reproduce.py experiment=batch_variance    the 1/b law
        python scripts/reproduce.py experiment=batch_variance problem=ridge device=cuda

      problem=, data= and their keys are those of the train command. Name the folder with hydra.run.dir=DIR.

      Experiments: batch_variance, schedules, noise_floor, shuffling, strongly_convex, convex, nonconvex, staged,
      batch_rate, divergence, saddle, remedies, and any other file in conf/experiment.

      $CONFIG
