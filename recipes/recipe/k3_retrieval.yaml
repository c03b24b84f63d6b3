# @package _global_
# A small model that learns to retrieve over 16K tokens; see docs/evaluation.md.
defaults:
  - /model: k3_retrieval
  - /curriculum: k3_retrieval
  - _self_

optim: {lr: 8e-3, schedule: wsd, warmup: 0.02}
