# @package _global_
# The first run, anywhere: every K3 part in minutes on two CPU cores.
defaults:
  - /model: k3_small
  - /curriculum: k3_small
  - _self_

optim: {lr: 4e-3, warmup: 0.3}
run: {micro_batch: 8192}
checkpoint: {every: 50}
eval: {every: 100, tokens: 65_536}
