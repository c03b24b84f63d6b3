"""Records each step: in metrics.jsonl always, and in Weights & Biases if asked."""

import json
import math
import re
import sys
from dataclasses import asdict
from pathlib import Path
from queue import SimpleQueue
from threading import Thread

from k3train.config.recipe import Recipe
from k3train.files import set_aside

Row = dict[str, float]


class Metrics:
    def __init__(self, recipe: Recipe, resumed_step: int) -> None:
        path = Path(recipe.run.dir, "metrics.jsonl")
        if not resumed_step and path.exists() and path.stat().st_size:
            note = f"there is no checkpoint, so the run starts anew. Its metrics so far are in {set_aside(path)}."
            print(f"warning: {note}", file=sys.stderr)
        self.file = path.open("ab", buffering=0)
        self.file.truncate(_bytes_through(resumed_step, path))
        self.rows: SimpleQueue[Row | None] = SimpleQueue()
        self.tracker = Thread(target=_track, args=(recipe, self.rows), daemon=True)
        if recipe.wandb.mode != "disabled":
            self.tracker.start()

    def write(self, row: Row) -> None:
        plain = {name: value if math.isfinite(value) else None for name, value in row.items()}  # JSON has no NaN
        self.file.write(json.dumps(plain).encode() + b"\n")
        if self.tracker.is_alive():
            self.rows.put(row)

    def close(self) -> None:
        self.file.close()
        if self.tracker.is_alive():
            self.rows.put(None)
            self.tracker.join(timeout=60)


def _bytes_through(step: int, path: Path) -> int:
    """Later steps will be taken again, and a crash may have left anything among them. All before them stays."""
    size = kept = 0
    with path.open("rb") as lines:
        for line in lines:
            size += len(line)
            if (whole := re.search(rb'"step": ?(\d+).*}\r?\n', line)) and int(whole[1]) <= step:
                kept = size
    return kept


def _track(recipe: Recipe, rows: SimpleQueue[Row | None]) -> None:
    """Runs in a thread of its own, so that a slow or failing service never holds up training."""
    try:
        import wandb

        if recipe.wandb.mode == "online" and not wandb.login(prompt=False):
            raise PermissionError("no API key; run `wandb login`, or set wandb.mode=offline")
        folder = Path(recipe.run.dir)
        settings = {"mode": recipe.wandb.mode, "console": "off", "silent": True}
        run = wandb.init(
            project=recipe.wandb.project, name=folder.name, group=recipe.wandb.group or folder.name, dir=folder,
            config=asdict(recipe), settings=settings,
        )  # fmt: skip
        for row in iter(rows.get, None):
            run.log(row, step=int(row["step"]))
        run.finish()
    except Exception as error:
        print(f"warning: wandb failed, and training goes on without it: {error}", file=sys.stderr)
