# @package _global_
# 1.47B parameters. One H100 holds all four stages; on a node of eight, add parallel.cp=[1,2,8,8].
defaults:
  - /model: k3_1b
  - /curriculum: k3_1b
  - _self_

optim: {lr: 2e-3}
