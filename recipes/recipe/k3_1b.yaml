# @package _global_
# For one H100 or one node: 1.47B parameters.
defaults:
  - /model: k3_1b
  - /curriculum: k3_1b
  - _self_

optim: {lr: 2e-3}
run: {activations: [keep, keep, recompute, recompute]}
