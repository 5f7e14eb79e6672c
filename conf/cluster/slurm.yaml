# @package _global_
# A sweep as a Slurm job array, through submitit. Its other settings are under hydra.launcher.
defaults:
  - override /hydra/launcher: submitit_slurm

cluster:
  partition: null
  account: null
  time: 60 # minutes for each job; one that needs more saves its run and is requeued
  width: 16 # jobs at once
  gpus: 1 # for each job: 1, 0, or a type such as a100:1
  cpus: 2 # for each job
  memory: 8 # GB for each job
  requeues: 20 # time-outs that a job may have; preemptions are not counted

hydra:
  mode: MULTIRUN
  launcher:
    name: sgdstudy
    partition: ${cluster.partition}
    account: ${cluster.account}
    timeout_min: ${cluster.time}
    array_parallelism: ${cluster.width}
    gres: ${gres:${cluster.gpus}}
    cpus_per_task: ${cluster.cpus}
    mem_gb: ${cluster.memory}
    max_num_timeout: ${cluster.requeues}
    signal_delay_s: 60
    stderr_to_stdout: true
    submitit_folder: ${hydra.sweep.dir}/slurm/%j
    additional_parameters:
      requeue: true
    setup:
      - export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK # some versions of srun do not inherit it
