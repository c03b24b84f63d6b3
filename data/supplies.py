"""What each stage will read, and whether the store has enough of it. Known before training starts."""

from itertools import groupby
from typing import NamedTuple

import numpy as np

from k3train.data.loader import Loader, synthetic_rows

MANY_PASSES = 4
FEW_LONG = 0.1


class Supply(NamedTuple):
    """One source in one stage. Synthetic tasks are the source `synthetic`, which never runs out."""

    stage: int
    """Counted from 1."""
    length: int
    source: str
    needed: int
    """Positions that the stage reads, counting padding as text."""
    available: int
    """Positions in the documents that the stage draws on."""
    passes: float
    """How often the most-read of those documents will have been read by the stage's end. Above 1, they repeat."""
    long_share: float
    """The share of `needed` that is in documents too long for the stage before."""
    waiting: int = 0
    """Positions in the source's documents that wait for a longer stage, as they hold an image too large for a row."""


def supply(loader: Loader) -> list[Supply]:
    pools, rows = loader.pools, []
    tokens, read = np.array([pool.tokens for pool in pools]), np.zeros(len(pools))
    sources, shortest = np.array([pool.source for pool in pools]), np.array([pool.longer_than for pool in pools])
    for index, stage in enumerate(loader.curriculum.stages):
        made_up = synthetic_rows(stage, stage.steps * stage.rows) * stage.length
        needed = loader.shares[index] * (stage.steps * stage.batch - made_up)
        read += needed
        is_long = shortest >= loader.curriculum.previous_length(index)
        waits = np.array([pool.needs > stage.length for pool in pools])
        for source in dict.fromkeys(sources[(needed > 0) | waits].tolist()):
            used = (sources == source) & (needed > 0)
            total, passes = needed[used].sum(), (read / tokens)[used].max(initial=0)
            figures = (
                round(total),
                int(tokens[used].sum()),
                float(passes),
                float(needed[used & is_long].sum() / (total or 1)),
            )
            waiting = int(tokens[(sources == source) & waits].sum())
            rows.append(Supply(index + 1, stage.length, source, *figures, waiting))
        if made_up:
            rows.append(Supply(index + 1, stage.length, "synthetic", made_up, made_up, 1.0, 1.0))
    return rows


def shortages(rows: list[Supply]) -> list[str]:
    """A sentence for each stage that repeats its data often, has few documents that need its length, or skips some."""
    notes = []
    for stage, members in groupby(rows, lambda row: row.stage):
        sources = list(members)
        worst = max(sources, key=lambda row: row.passes)
        if worst.passes > MANY_PASSES:
            notes.append(f"By the end of stage {stage}, parts of {worst.source} are read {worst.passes:,.0f} times.")
        notes += [
            f"Stage {stage} does not read {row.waiting:,} positions of {row.source}, whose images or clips need longer "
            "rows. A lower media.max_patches makes them fit."
            for row in sources
            if row.waiting
        ]
        share = sum(row.needed * row.long_share for row in sources) / sum(row.needed for row in sources)
        if share < FEW_LONG and worst.length > min(row.length for row in rows):
            notes.append(
                f"Only {share:.0%} of stage {stage} needs its length of {worst.length:,}: "
                "add long documents, or raise its upsample or synthetic."
            )
    return notes
