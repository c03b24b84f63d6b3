model:
  vocab: 272
  hidden: 8
  layers: 2
  block: 3
  kda_heads: 1
  mla_heads: 1
  q_rank: 8
  kv_rank: 16
  dense_width: 8
  latent: 8
  expert_width: 8
  experts: 3
  top_k: 2
  shared_experts: 2
  dense_layers: 1
  pattern: KKKM
  kda_dim: 8
  key_dim: 16
  shared_key_dim: 8
  value_dim: 16
  gate_cap: 4.0
  up_cap: 25.0
  eps: 1.0e-05
  init_std: 0.02
optim:
  lr: 0.01
  kind: muon
  schedule: cosine
  warmup: 0.1
  cooldown: 0.2
  final_lr: 0.1
  weight_decay: 0.1
  momentum: 0.95
  nesterov: true
  beta1: 0.9
  beta2: 0.95
  eps: 1.0e-08
  clip_norm: 1.0
  clip_logit: 100.0
  max_skips: 5
curriculum:
  stages:
  - length: 4
    tokens: 80
    batch: 8
    mixture: []
    upsample: 1.0
    synthetic: 0.0
    tasks:
    - needles
    - chains
    - sums
    - reorder
run:
  dir: tests/train/runs/version-1
  seed: 0
  init_from: null
  stop_step: 4
  minutes: null
  skip: []
  micro_batch: 32768
  activations:
  - keep
  device: cpu
  kernels: true
  graphs: true
  profile: []
data:
  path: tests/data/stores/version-1
  tokenizer: bytes
  end_of_text: null
  cache: null
  held_out_tokens: 4194304
  held_out_path: null
  format: auto
  text_column: text
  id_column: id
  source_column: source
  encoding: null
  token_dtype: null
  filters:
  - binary
  - encoded
  - log
  - looping
  - low_quality
  - truncated
  scorer: null
  min_score: 0.5
  max_removed: 0.5
  deduplicate: true
  similarity: 0.75
  workers: null
  ray: null
parallel:
  pp: 1
  interleave: 1
  cp:
  - 1
  ep: 1
  shard: 1
  balanced: true
  transport: collective
  engine: native
  zero: null
  offload: false
  timeout: 600.0
checkpoint:
  every: 1000
  keep: 2
  milestones:
  - 2
eval:
  every: 1000
  tokens: 1024
wandb:
  mode: disabled
  project: k3train
precision: auto
