# @package _global_
# The released model, for clusters.
defaults:
  - /model: k3_2p8t
  - /curriculum: k3_2p8t
  - _self_

optim: {lr: 2e-4}
run: {micro_batch: 8192, activations: recompute}
parallel: {shard: 0}
checkpoint: {every: 250}
