# @package _global_
# The released model, for clusters.
defaults:
  - /model: k3_2p8t
  - /curriculum: k3_2p8t
  - _self_

optim: {lr: 2e-4}
run: {micro_batch: 8192, activations: recompute}
parallel: {pp: 8, ep: 64, shard: 0, cp: [1, 4, 16, 64]}  # for a multiple of 512 GPUs; it has never run
checkpoint: {every: 250}
