# @package _global_
# The whole procedure in minutes on two CPU cores: ladders at three widths, a fit, and a forecast that is checked.
settings:
  - model.layers=2  # with more, the best size for these budgets is below the dial
  - run.device=cpu
  - curriculum.stages.0.length=64
  - curriculum.stages.0.batch=1024
  - eval.tokens=32_768
  - optim.final_lr=0
widths: [16, 32, 64]
budgets: [4e10, 8e10, 1.6e11, 3.2e11, 6.4e11]
token_range: [130_000, 2_000_000]
branch: true
warmup_steps: 20
forecast: {times: 2, width: 64}
