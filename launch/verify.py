"""Prove that a layout computes what one process does. Exits 0 if it does.

    torchrun --nproc-per-node 8 launch/verify.py recipe=k3_tiny parallel.pp=2 parallel.ep=2 parallel.cp=2 precision=fp64

It takes pretrain.py's settings, and compares the loss, every gradient and every update in the first step of each
curriculum stage. The one process must fit beside the layout on each rank, so shrink a large model or a long stage.
"""

import os
import sys

from k3train import cli


def main(arguments: list[str]) -> None:
    from k3train.config.load import load_recipe

    recipe = load_recipe(arguments)

    from k3train.train.verify import report, verify

    differences = verify(recipe)
    if not int(os.environ.get("RANK", 0)):
        print(report(differences), flush=True)
        sys.exit(not all(difference.within_limit for difference in differences))


if __name__ == "__main__":
    cli.run(main, __doc__)
