# Arguments of lightning.Trainer; add others as +trainer.NAME=VALUE. These need loop=plain.
precision: null
gradient_clip_val: null
accumulate_grad_batches: 1 # splits each batch
strategy: auto
devices: 1
