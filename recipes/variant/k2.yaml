# @package _global_
# The K2-style baseline: K3 with each of its changes switched off. Unlike K2, it has no rotary positions.
model: {pattern: M, attnres: false, latent: null, gate_cap: .inf, up_cap: .inf}
optim: {balance: sign, per_head: false}
