"""Train a model. The same command again resumes.

    torchrun launch/pretrain.py recipe=k3_small
    torchrun --nproc-per-node 8 launch/pretrain.py recipe=k3_1b data.path=books/ optim.lr=1e-3

recipe= is k3_tiny, k3_small, k3_proxy, k3_1b, k3_2p8t or a YAML file of your own.
docs/settings.md lists every setting; a run's config.yaml shows their values.
"""

from k3train import cli


def main(arguments: list[str]) -> None:
    from k3train.config.load import load_recipe

    config = load_recipe(arguments)

    from k3train.train.loop import pretrain

    pretrain(config)


if __name__ == "__main__":
    cli.run(main, __doc__)
