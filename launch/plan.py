"""Estimate a recipe's memory, traffic and time on a cluster, and list the best layouts that fit. It needs no GPU.

    python launch/plan.py recipe=k3_2p8t gpus=4096
    python launch/plan.py recipe=k3_1b gpus=8 gpu=a100 gpu_gib=40 'parallel.cp=[1,2,8,8]'

gpus=      how many GPUs there are, in nodes of eight (default: 1)
gpu=       h100 (the default), h100-pcie, h100-nvl, h200, h200-nvl or a100
gpu_gib=   each one's memory, if it is not the usual for its kind
host_gib=  the host's memory for each GPU (default: 256)
layouts=   how many of the best layouts to list (default: 3)

All else is as for pretrain.py: recipe=, width=, variant= and any setting. docs/planning.md explains the figures.
"""

from k3train import cli


def main(arguments: list[str]) -> None:
    from k3train.config.load import load, load_recipe, take
    from k3train.config.plan import PlanConfig

    _, others = take(arguments, *vars(PlanConfig()))
    config = load(PlanConfig, [argument for argument in arguments if argument not in others])
    recipe = load_recipe(others)

    from k3train.plan.report import report

    report(recipe, config)


if __name__ == "__main__":
    cli.run(main, __doc__)
