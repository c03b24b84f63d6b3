# @package _global_
# The released model, for clusters.
defaults:
  - /model: k3_2p8t
  - /curriculum: k3_2p8t
  - _self_

optim: {lr: 2e-4}
# For 4,096 H100s, by launch/plan.py's estimates. It has never run.
parallel: {pp: 32, ep: 128, shard: 0, cp: [2, 16, 64, 128]}
checkpoint: {every: 250}
