defaults:
  - train
  - _self_

samples: null # a budget of per-sample gradients, in place of steps
epochs: null # the same, in passes over the data
target: null # a share of the first gap, such as 0.01; for a network, a loss
rank_by: gap # or heldout_loss

hydra:
  run:
    dir: outputs/${folder_name:tune,${hydra.runtime.choices.problem},${hydra.runtime.choices.data}}
  help:
    template: |
      Search for the best schedule, step size and batch, and confirm them on fresh seeds.

        python scripts/tune.py steps=2000                     the best schedule and step, at batch 64
        python scripts/tune.py epochs=20                      the same, and the best batch
        python scripts/tune.py target=0.01                    what each batch needs, and the critical batch
        python scripts/tune.py steps=2000 schedule=constant,cosine batch=8,64

      A target is a share of the first gap, or for a network a training loss.
      The other keys are those of the train command. Name the folder with hydra.run.dir=DIR.

      $APP_CONFIG_GROUPS
      $CONFIG
