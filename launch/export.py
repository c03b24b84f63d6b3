"""Write a checkpoint as a folder in the released Hugging Face format.

    python launch/export.py run.dir=runs/k3_small output=exports/small
    python launch/export.py run.dir=runs/k3_1b output=exports/1b step=4000 experts=mxfp4

run.dir=   a run folder, or a step-N folder inside one
output=    the folder to make; it must be new or empty
step=      the checkpoint to take (default: the newest)
experts=   bf16, or mxfp4 for 4-bit routed experts as in the release (default: mxfp4 after a quantised stage)
shard_gb=  the size of a safetensors file (default: 5)
store=     none leaves the tokeniser out; or the run's token store, for a checkpoint with no copy of it

docs/export.md describes the folder.
"""

from k3train import cli


def main(arguments: list[str]) -> None:
    from k3train.config.export import ExportConfig
    from k3train.config.load import load

    config = load(ExportConfig, arguments)

    from k3train.train.export import export

    export(config)


if __name__ == "__main__":
    cli.run(main, __doc__)
