# @package _global_
# The whole procedure in minutes on two CPU cores: ladders at three widths, a fit, and a forecast that is checked.
settings:
  - curriculum.stages.0.length=64
  - curriculum.stages.0.batch=1024
  - eval.tokens=32_768
  - optim.final_lr=0
widths: [32, 64, 96]
budgets: [7e10, 1.4e11, 2.8e11, 5.6e11, 1.1e12]
token_range: [52_000, 800_000]
branch: true
warmup_steps: 20
forecast: {times: 2, width: 96}
