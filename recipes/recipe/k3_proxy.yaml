# @package _global_
# The size that scaling sweeps use: 78M parameters, minutes on one H100.
defaults:
  - /model: k3_proxy
  - /curriculum: k3_proxy
  - _self_

optim: {lr: 3e-3}
