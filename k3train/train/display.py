"""What the terminal shows: a summary, then a progress bar, or plain lines where there is no terminal."""

import sys
import time
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column, Table

from k3train.data import Curriculum
from k3train.train.metrics import Row
from k3train.units import short

SECONDS_BETWEEN_LINES = 10


class Display:
    def __init__(self, curriculum: Curriculum) -> None:
        self.curriculum = curriculum
        width = None if sys.stdout.isatty() else 120
        self.console = Console(markup=False, highlight=False, emoji=False, width=width)
        self.bar = Progress(BarColumn(None), TextColumn("{task.description}"), console=self.console, expand=True)
        self.task = self.bar.add_task("starting", total=curriculum.tokens)
        self.printed_at = -float("inf")
        self.rate = 0.0

    def summary(self, facts: dict[str, str]) -> None:
        table = Table.grid(Column(no_wrap=True), Column(overflow="fold"), padding=(0, 2))
        for label, text in facts.items():
            table.add_row(label, text)
        self.console.print(table)
        if self.console.is_interactive:
            self.bar.start()

    def step(self, row: Row) -> None:
        step, curriculum = int(row["step"]), self.curriculum
        done = curriculum.tokens_through(step)
        self.rate += (row["tokens_per_s"] - self.rate) * (0.2 if self.rate else 1)
        left = timedelta(seconds=round((curriculum.tokens - done) / self.rate))
        line = (
            f"stage {row['stage']:.0f}/{len(curriculum.stages)}  step {step}/{curriculum.steps}  "
            f"loss {row['loss']:.3f}  {short(row['tokens_per_s'])} tok/s  MFU {row['mfu']:.0%}  {left} left"
        )
        self.bar.update(self.task, completed=done, description=line)
        if not self.console.is_interactive and time.monotonic() - self.printed_at >= SECONDS_BETWEEN_LINES:
            self.printed_at = time.monotonic()
            self.say(line)
        if "val_loss" in row:
            self.say(f"step {step}: held-out loss {row['val_loss']:.4f}, {row['val_bpb']:.4f} bits per byte")

    def say(self, message: str) -> None:
        self.console.print(message, soft_wrap=True)

    def close(self) -> None:
        if self.console.is_interactive:
            self.bar.stop()
