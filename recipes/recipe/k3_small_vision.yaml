# @package _global_
# k3_small with a small vision tower, which learns to read text rendered into images and clips.
defaults:
  - /model: k3_small
  - /curriculum: k3_small_vision
  - _self_

model:
  vision: {layers: 2, hidden: 64, heads: 2, head_dim: 32, mlp_width: 128, table_rows: 8, table_columns: 16}
data: {media: {rendered: true, max_patches: 512}}
optim: {lr: 6e-3, warmup: 0.1}
checkpoint: {every: 100}
eval: {every: 100, tokens: 32_768}
