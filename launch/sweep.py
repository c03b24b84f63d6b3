"""Train a grid of small models, then fit a scaling law and write a report. The same command again resumes.

    python launch/sweep.py sweep=tiny
    python launch/sweep.py sweep=isoflop data.path=stores/web model.vocab=50304 dry_run=true
    python launch/sweep.py 'widths=[256]' 'lrs=[0.5,1,2]' 'seeds=[0,1]' output=runs/rates

sweep=      tiny, study, isoflop, ladder, search, ablations or a YAML file of your own
output=     the sweep's folder (default: runs/sweep-NAME)
widths=, budgets=, tokens=, ratios=, lrs=, batches=, seeds=, variants=
            lists, of which every combination is a point
branch=     true makes ladders: several decays off one run
forecast.times=
            forecast a run this many times larger than any point, then make it
workers=    points that share a GPU, or the CPU, at a time
launcher=   local (the default), or slurm with slurm.partition=gpu slurm.time=120
dry_run=    true prints the cost and stops

Settings of pretrain.py, such as data.path= or wandb.mode=, go to every point. docs/scaling.md is the manual.
"""

import os

from k3train import cli


def main(arguments: list[str]) -> None:
    from k3train.errors import require
    from k3train.scaling.config import load_sweep

    require("RANK" not in os.environ, "A sweep starts its own workers: run it with python, not torchrun.")
    config = load_sweep(arguments)

    from k3train.scaling.sweep import sweep

    sweep(config)


if __name__ == "__main__":
    cli.run(main, __doc__)
