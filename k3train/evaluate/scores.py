"""A whole evaluation: prints each figure as it comes, and writes scores.json and the plots."""

import json
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from k3train.config.evaluate import LONGEST, EvaluateConfig
from k3train.config.recipe import EvalConfig
from k3train.data import held_out_rows
from k3train.data.config import SHORTEST_TASK
from k3train.data.synthetic import MOST_HELD_OUT_NOTES, TOKENS_PER_NOTE, Tasks
from k3train.errors import require
from k3train.evaluate.figures import draw
from k3train.evaluate.losses import HeldOut, Loss
from k3train.evaluate.retrieval import retrieval
from k3train.evaluate.text import held_out_store
from k3train.evaluate.trained import Trained
from k3train.files import replace_file, set_aside, writing
from k3train.parallel.mesh import world_size

VERSION = 1
SCORES = "scores.json"


def evaluate(config: EvaluateConfig) -> None:
    require(world_size() == 1, "Evaluation is one process: start it with python, not torchrun.")
    trained = Trained(config)
    length = config.length or (trained.stage.length if trained.stage else trained.longest_row) or 0
    require(0 < length <= LONGEST, f"{trained.folder} gives no row length of up to {LONGEST:,}: add length=.")
    tokens = config.tokens or (trained.recipe and trained.recipe.eval.tokens) or EvalConfig.tokens
    text = HeldOut(trained, held_out_store(config.data, trained), length, tokens)
    require(held_out_rows(text.store, length, tokens), "No held-out document fits whole: raise length= or tokens=.")
    output = _output(config, trained)
    scores = {
        "version": VERSION,
        "model": str(trained.folder.absolute()),
        "step": trained.checkpoint.step if trained.checkpoint else None,
        "data": str(text.store.folder.absolute()),
        "dtype": str(trained.dtype).removeprefix("torch."),
        "length": length,
        **_losses(text),
        "retrieval": _retrieval(config, trained, text),
    }
    file, record = output / SCORES, json.dumps(scores, indent=1) + "\n"
    if file.exists() and file.read_bytes() != record.encode():  # other text or lengths, which may have taken hours
        print(f"\nThe scores from before are now in {set_aside(file)}")
    replace_file(file, record)
    draw(scores, output)
    print(f"\n{SCORES} and the plots are in {output}")


def _losses(text: HeldOut) -> dict[str, Any]:
    def shown(name: str, loss: Loss) -> dict[str, Any]:
        bits = "-" if loss.bits_per_byte is None else f"{loss.bits_per_byte:.4f}"
        print(f"{name:32}{loss.tokens:12,}{loss.loss:9.4f}{bits:>15}", flush=True)
        return loss._asdict()

    print(f"{f'Held-out text, rows of {text.length:,}':32}{'tokens':>12}{'loss':>9}{'bits per byte':>15}")
    whole = shown("all", text.loss())
    shuffled = shown("all, with images shuffled", text.loss(shuffle_images=True)) if text.store.media else None
    sources = [{"source": name, **shown(f"source {name!r}", loss)} for name, loss in text.by_source().items()]
    positions = [
        {"first": seen[0], "last": seen[-1], **shown(f"position {seen[0]:,} to {seen[-1]:,}", loss)}
        for seen, loss in text.by_position().items()
    ]
    return {"held_out": whole, "shuffled_images": shuffled, "sources": sources, "positions": positions}


def _retrieval(config: EvaluateConfig, trained: Trained, text: HeldOut) -> dict[str, list[dict[str, Any]]]:
    stages = trained.recipe.curriculum.stages if trained.recipe else []
    taught = [task for stage in stages if stage.synthetic for task in stage.tasks]
    quarters = [text.length >> shift for shift in range(0, 32, 2) if text.length >> shift >= SHORTEST_TASK]
    lengths = sorted(set(quarters if config.lengths is None else config.lengths))
    tasks, results = Tasks(text.store, "held_out"), dict[str, list[dict[str, Any]]]()
    for task in dict.fromkeys((taught or ["needles"]) if config.tasks is None else config.tasks) if lengths else ():
        print(f"\n{task:10}{'questions':>10}{'% right':>9}   by depth, from the start of the row")
        for length in lengths:
            asked, right = (x.tolist() for x in retrieval(trained, tasks, task, length, text.tokens, config.depths))
            row = {"length": length, "accuracy": sum(right) / sum(asked), "asked": asked, "right": right}
            results.setdefault(task, []).append(row)
            cells = "".join(f"{100 * r / a:7.1f}" if a else f"{'-':>7}" for a, r in zip(asked, right, strict=True))
            print(f"{length:10,}{sum(asked):10,}{100 * row['accuracy']:9.1f} {cells}", flush=True)
    if stages and (untaught := [task for task in results if task not in taught]):
        print(f"\nIts curriculum has no {' or '.join(untaught)}. Only a large model answers a task that it never met.")
    elif results and (known := trained.longest_row) and known < min(lengths[-1], MOST_HELD_OUT_NOTES * TOKENS_PER_NOTE):
        print(f"\nIt was trained on rows of up to {known:,}. Longer ones also hold more notes, and longer numbers.")
    return results


def _output(config: EvaluateConfig, trained: Trained) -> Path:
    """Never inside a checkpoint, which may be pruned, or an export, which may be published."""
    saved = (trained.checkpoint.path if trained.checkpoint else trained.folder).resolve()
    in_run = saved.parent.name == "checkpoints" and trained.checkpoint
    default = saved.parents[1] / "evaluations" / saved.name if in_run else Path(f"{saved}-evaluation")
    output = Path(config.output or default).expanduser()
    with writing(output):
        output.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=output).close()
    return output
