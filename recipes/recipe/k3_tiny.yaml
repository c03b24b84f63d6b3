# @package _global_
# For tests: all four stages in seconds.
defaults:
  - /model: k3_tiny
  - /curriculum: k3_tiny
  - _self_

optim: {lr: 1e-2, warmup: 0.1}
eval: {tokens: 1024}
