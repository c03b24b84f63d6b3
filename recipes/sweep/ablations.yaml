# @package _global_
# Each of K3's changes switched off alone, and all together, at equal FLOPs over three seeds.
variants:
  - k3
  - model.pattern=M
  - model.attnres=false
  - model.latent=null
  - model.gate_cap=inf model.up_cap=inf
  - optim.balance=sign
  - optim.per_head=false
  - optim.kind=adamw
  - k2
baseline: k3
widths: [256]
budgets: [3e15]
seeds: [0, 1, 2]
