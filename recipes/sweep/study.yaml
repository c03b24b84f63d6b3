# @package _global_
# K3 against the K2-style baseline, in a few minutes on one H100. docs/scaling.md gives the outcome.
settings:
  - data.tokenizer=bpe:8192
  - model.vocab=8192
  - curriculum.stages.0.length=1024
  - curriculum.stages.0.batch=16_384
  - run.micro_batch=16_384
  - checkpoint.every=100_000
  - optim.final_lr=0
variants: [k3, k2]
baseline: k2
widths: [64, 160, 256, 384]
budgets: [3.2e13, 6.4e13, 1.25e14, 2.5e14, 5e14, 7e14, 1e15]
token_range: [4e6, 5.5e7]
branch: true
warmup_steps: 50
workers: 8
checkpoints: false
forecast: {times: 5, width: 384}
