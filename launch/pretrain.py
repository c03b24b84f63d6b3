"""Train a model. The same command again resumes.

    torchrun launch/pretrain.py recipe=k3_small
    torchrun --nproc-per-node 8 launch/pretrain.py recipe=k3_1b data.path=books/ optim.lr=1e-3
    python launch/pretrain.py --multirun width=128,256 variant=k3,k2

recipe=     k3_tiny, k3_small, k3_small_vision, k3_retrieval, k3_proxy, k3_1b, k3_2p8t or your own YAML file
width=      the size dial: a model in K3's proportions, with its batch, learning rate and token budget
variant=    k2 for the K2-style baseline, or a YAML file of changes
--multirun  train every combination of the listed values in turn, each in a folder inside run.dir

docs/settings.md lists every setting; a run's config.yaml shows their values.
"""

from k3train import cli


def main(arguments: list[str]) -> None:
    from k3train.config.load import load_recipe
    from k3train.config.multirun import FLAGS, load_multirun

    several = FLAGS & set(arguments)
    recipes = load_multirun(arguments) if several else [load_recipe(arguments)]

    from k3train.train.loop import pretrain
    from k3train.train.series import in_turn

    if several:
        in_turn(recipes)
    else:
        pretrain(recipes[0])


if __name__ == "__main__":
    cli.run(main, __doc__)
