defaults:
  - _self_
  - data: breast_cancer # each problem picks its own; data=NAME wins
  - problem: logistic
  - schedule: constant
  - optimizer: sgd
  - trainer: default
  - logger: tensorboard
  - callbacks: default
  - cluster: null # a sweep runs in this process, one run after another
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

batch: 64 # or full, for gradient descent
sampling: iid # iid (with replacement), distinct (no repeats in a batch) or shuffle (epochs)
steps: auto # 10,000 for convex problems, up to 2,000 for networks
seeds: auto # 32, or fewer for a costly problem
seed: 0
measure:
  every: auto # exact metrics every N steps
  exact_curve: auto # linear models: the predicted curve; auto skips it where it would be slow
bounds: [] # dotted names of your own Bound objects
device: auto # cpu or cuda
dtype: auto # float64 for convex problems, float32 for networks
loop: blocks # plain runs one seed in an ordinary Lightning module
checkpoint_every: 60 # seconds
report: auto # report.html for a single run, but not for each run of a sweep

hydra:
  output_subdir: null # summary.json holds the command and the resolved config
  job:
    chdir: false
  run:
    dir: outputs/${folder_name:${hydra.runtime.choices.problem},${hydra.runtime.choices.data},${hydra.runtime.choices.schedule},b${batch}}
  sweep:
    dir: outputs/${folder_name:sweep,${swept_keys:}}
    subdir: ${run_name:${hydra.job.num}}
  help:
    app_name: sgdstudy
    template: |
      Run SGD over many seeds, measure it at every step, and check it against the theory.

        python scripts/train.py schedule=sqrt batch=64        one run
        python scripts/train.py problem=ridge schedule.lr=0.05 problem.l2=0.01
        python scripts/train.py data=file data.path=mine.csv data.target=label
        python scripts/train.py -m batch=1,8,64               a sweep
        python scripts/train.py -m batch=1,8,64 cluster=slurm cluster.partition=gpu

      Name the folder with hydra.run.dir=DIR, or hydra.sweep.dir=DIR. The same command resumes it.

      Choose with group=option:

      $APP_CONFIG_GROUPS
      Set with key=value:

      $CONFIG
