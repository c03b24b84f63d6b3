"""Score a trained model: held-out loss by source and by position, and retrieval by length and depth.

    python launch/evaluate.py run.dir=runs/k3_small
    python launch/evaluate.py run.dir=exports/small data.held_out_path=docs tokens=65536 'lengths=[256,4096]'

run.dir=             a run folder, a step-N folder inside one, or an exported folder
step=                the checkpoint to take (default: the newest)
data.held_out_path=  documents to score (default: the held-out split of the run's data)
data.path=           or a store or corpus, of which the held-out split is scored
tokens=              the most tokens behind each figure (default: the run's eval.tokens)
length=              the row length for the losses (default: that of the checkpoint's stage)
lengths=             the row lengths for retrieval (default: length, a quarter of it, and so on)
tasks=               any of [needles,chains,sums,reorder,recall], or [] (default: those it was trained on, or needles)
depths=              stretches of the row that retrieval is reported for (default: 5)
output=              the folder for scores.json and the plots (default: evaluations/step-N in the run)
store=               the run's token store, if it has moved
run.device=, precision=  as in training

docs/evaluation.md describes the scores.
"""

from k3train import cli


def main(arguments: list[str]) -> None:
    from k3train.config.evaluate import EvaluateConfig
    from k3train.config.load import load

    config = load(EvaluateConfig, arguments)

    from k3train.evaluate.scores import evaluate

    evaluate(config)


if __name__ == "__main__":
    cli.run(main, __doc__)
