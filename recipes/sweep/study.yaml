# @package _global_
# K3 against the K2-style baseline, in a few minutes on one H100. docs/scaling.md gives the outcome.
settings:
  - data.tokenizer=bpe:8192
  - model.vocab=8192
  - curriculum.stages.0.length=1024
  - curriculum.stages.0.batch=4096
  - run.micro_batch=4096
  - eval.every=100_000
  - checkpoint.every=100_000
  - optim.final_lr=0
variants: [k3, k2]
baseline: k2
widths: [96, 128, 192, 320]
budgets: [3.3e13, 1e14, 2.5e14, 5e14, 1e15]
lrs: [0.5]
token_range: [2e6, 4e7]
branch: true
warmup_steps: 100
workers: 4
checkpoints: false
forecast: {times: 5, width: 320}
