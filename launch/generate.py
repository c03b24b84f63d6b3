"""Continue a prompt with a trained model, and print the text as it comes.

    python launch/generate.py run.dir=runs/k3_small prompt='def parse('
    python launch/generate.py run.dir=exports/small prompt_file=story.txt tokens=1000 temperature=0.8 seed=1

run.dir=      a run folder, a step-N folder inside one, or a folder in the released format
prompt=       the start of a document, taken as typed (default: none)
prompt_file=  a UTF-8 file that holds the prompt, in place of prompt=
tokens=       the most to add; end-of-text stops it sooner (default: 256)
temperature=  0 always takes the likeliest token (default: 1)
top_k=        draw only from this many of the likeliest tokens (default: 0, no limit)
top_p=        draw only from the fewest tokens that have this probability (default: 0.95)
seed=         the same seed and settings give the same text (default: 0)
chunk=        tokens of the prompt to read in one pass (default: 8192)
step=         the checkpoint to take (default: the newest)
store=        the run's token store, for a checkpoint that has no copy of its tokeniser
precision=    fp64, fp32, bf16 or auto;  run.device= cuda, cpu or auto

docs/long-context.md describes the cache.
"""

import signal
import sys

from k3train import cli


def main(arguments: list[str]) -> None:
    from dataclasses import replace

    from k3train.config.generate import GenerateConfig
    from k3train.config.load import load, take

    (prompt,), others = take(arguments, "prompt")  # Hydra would read brackets, quotes and ${...} in it
    settings = replace(load(GenerateConfig, others), prompt=prompt)

    from k3train.evaluate.generation import generate

    generate(settings)


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # end quietly when the reader does, as in `| head`
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    cli.run(main, __doc__)
