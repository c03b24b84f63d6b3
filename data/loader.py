"""The global batch of any step, as a pure function of store, curriculum and seed.

A stage's rows come in blocks. Each block takes the next stretch of every pool's stream, packs it and shuffles the
rows. All blocks but the last take the same number of tokens, so any block can be made without those before it.
Images and clips cannot be cut, so blocks with them pack less evenly: the first few are each filled as far as they go,
and set the pace for the rest.
"""

import sys
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from k3train.data.batch import Batch, Row, collate
from k3train.data.config import Stage
from k3train.data.curriculum import Curriculum
from k3train.data.media.items import Media
from k3train.data.mixture import pool_shares
from k3train.data.packing import Packing, pack
from k3train.data.pools import Pool, make_pools
from k3train.data.store import TokenStore
from k3train.data.synthetic import Tasks

SLACK = 0.003
"""The share of a block left free, since later blocks may pack a little worse than the one that was tried."""
SYNTHETIC_STREAM = 1
FILLED_BLOCKS, DEVIATIONS = 12, 6
"""With media, later blocks take this many standard deviations less than the mean of those first ones."""


def block_rows(length: int) -> int:
    """Enough rows to mix many documents and to pack tightly, and few enough to pack in a moment."""
    return min(max((1 << 25) // length, 512), 1 << 15)


def synthetic_rows(stage: Stage, rows: int) -> int:
    """How many of a stage's first `rows` rows are synthetic. They are spaced evenly."""
    return rows * round(stage.synthetic * 10**9) // 10**9


def packed_rows(stage: Stage, steps: int) -> int:
    """The rows of a stage's first steps that come from the store."""
    return steps * stage.rows - synthetic_rows(stage, steps * stage.rows)


class Origin(NamedTuple):
    """Where the streams stood after this step, when the stage under way was changed. Later steps read on from there."""

    step: int
    places: list[int]


class StageRows:
    """The packed rows of one stage. A `places` array holds one place in each pool's stream."""

    def __init__(
        self,
        pools: list[Pool],
        shares: np.ndarray,
        start: np.ndarray,
        rows: int,
        length: int,
        seed: list[int],
        media: Media | None = None,
    ) -> None:
        self.pools, self.shares, self.start, self.length, self.seed = pools, shares, start, length, seed
        self.media = media if any(pool.needs and share for pool, share in zip(pools, shares, strict=True)) else None
        self._filled = [start]
        """Where the blocks start that follow a filled one."""
        self.block_rows = block_rows(length)
        self.last_block = max(rows // self.block_rows - 1, 0)  # it takes the odd rows too
        self.last_rows = rows - self.last_block * self.block_rows
        self._block = lru_cache(maxsize=2)(self._make_block)
        self._block_start = lru_cache(maxsize=2)(self._find_start)

    def row(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        block = min(index // self.block_rows, self.last_block)
        return self._block(block).row(index - block * self.block_rows)

    def beyond(self, rows: int) -> np.ndarray:
        """The nearest places that none of the first `rows` rows has read past: the end of their last block."""
        blocks = -(-rows // self.block_rows)
        return self.end if blocks > self.last_block else self._block_start(blocks)

    @cached_property
    def end(self) -> np.ndarray:
        """Where the next stage starts."""
        return self._fill(self.last_block, self.last_rows) if self.last_rows else self.start

    def _make_block(self, block: int) -> Packing:
        if block == self.last_block:
            return self._pack(block, self._block_start(block), self.end, self.last_rows)
        packing = self._pack(block, self._block_start(block), self._block_start(block + 1), self.block_rows)
        if packing.left_out:
            print(f"{packing.left_out:,} positions of media found no room, and are passed over once.", file=sys.stderr)
        return packing

    def _find_start(self, block: int) -> np.ndarray:
        if not self.media:
            return self._places(block * self._block_tokens) if block else self.start
        while len(self._filled) <= min(block, FILLED_BLOCKS):
            self._filled.append(self._fill(len(self._filled) - 1, self.block_rows))
        if block <= FILLED_BLOCKS:
            return self._filled[block]
        held = np.diff(np.sum(self._filled, axis=1))
        pace = max(held.mean() * (1 - SLACK) - DEVIATIONS * held.std(ddof=1) - self.length, held.min() / 2)
        return np.maximum(self._places(int(held.sum()) + (block - FILLED_BLOCKS) * int(pace)), self._filled[-1])

    @cached_property
    def _block_tokens(self) -> int:
        """What the first block can hold, less the slack and one row: a block's edges move by up to a row."""
        held = int((self._fill(0, self.block_rows) - self.start).sum())
        return max(int(held * (1 - SLACK)) - self.length, 1)

    def _places(self, tokens: int) -> np.ndarray:
        """Advances all pools at the pace of their shares, to within a row of `tokens` in all and never beyond."""
        count = len(self.pools)
        reach, close = (count + 1) * self.length, min(self.length // 2, tokens // 1000)
        low, high = max(tokens - reach, 0) * count, (tokens + reach) * count
        while high - low > 1:
            middle = (low + high) // 2
            places = self._places_at(middle)
            short = tokens - (places - self.start).sum()
            if 0 <= short <= close:
                return places
            low, high = (middle, high) if short > 0 else (low, middle)
        return self._places_at(low)

    def _places_at(self, tick: int) -> np.ndarray:
        """Each tick gives one pool its share of one more token, so only one pool at a time jumps to its next cut."""
        places, (rounds, turn) = self.start.copy(), divmod(tick, len(self.pools))
        for i, (pool, share) in enumerate(zip(self.pools, self.shares.tolist(), strict=True)):
            if advance := int(share * (rounds + (i < turn))):
                places[i] = max(places[i], pool.nearest_cut(int(places[i]) + advance, self.length))
        return places

    def _fill(self, block: int, rows: int) -> np.ndarray:
        """The furthest places up to which the block packs into `rows` with no whole document cut."""
        start = self._block_start(block)
        before, room = int((start - self.start).sum()), rows * self.length
        while True:
            end = np.maximum(self._places(before + room), start)
            self._top_up(end, room - int((end - start).sum()))
            overflow = self._pack(block, start, end, rows).overflow
            if not overflow:
                return end
            finest = room // 500 if self.media else self.length // 8  # with media, the search is made for more blocks
            room -= max(overflow // 2, finest, 1)

    def _top_up(self, places: np.ndarray, room: int) -> None:
        """Spends the last part of a row on whichever pools can use it. This matters in a stage of few rows."""
        for i in np.argsort(-self.shares, kind="stable")[: np.count_nonzero(self.shares)]:
            pool, place = self.pools[i], int(places[i])
            taken = room
            if pool.up_to <= self.length:
                sizes = pool.read(place, place + room + 1)[1]
                taken = int(sizes[:-1].sum())
            places[i] += taken
            room -= taken

    def _pack(self, block: int, start: np.ndarray, end: np.ndarray, rows: int) -> Packing:
        runs = [pool.read(int(low), int(high)) for pool, low, high in zip(self.pools, start, end, strict=True)]
        starts, sizes = (np.concatenate(column) for column in zip(*runs, strict=True))
        whole = np.repeat([pool.up_to <= self.length for pool in self.pools], [len(run[0]) for run in runs])
        return pack(starts, sizes, whole, rows, self.length, np.random.default_rng([*self.seed, block]), self.media)


class Loader:
    def __init__(self, store: TokenStore, curriculum: Curriculum, seed: int, origin: Origin | None = None) -> None:
        self.store, self.curriculum, self.seed = store, curriculum, seed % 2**64  # NumPy takes no negative seed
        self.pools = make_pools(store, curriculum, self.seed)
        self.shares = [pool_shares(self.pools, curriculum, index) for index in range(len(curriculum.stages))]
        self.origin = origin or Origin(0, [0] * len(self.pools))
        self._stages: dict[int, StageRows] = {}
        if any(stage.synthetic for stage in curriculum.stages):
            self._tasks = Tasks(store)

    def batch(self, step: int, rows: Sequence[int]) -> Batch:
        """These rows of the step's global batch. A row past the stage's `rows` is all padding."""
        index = self.curriculum.stage_index(step)
        stage = self.curriculum.stages[index]
        before = (step - 1 - self.curriculum.steps_before[index]) * stage.rows
        chosen = [self._row(index, before + row) if row < stage.rows else None for row in rows]
        return collate(chosen, stage.length, self.store.vocabulary.token_bytes)

    def origin_after(self, step: int) -> Origin:
        """For a changed curriculum to go on from. It repeats nothing, and passes over the rest of this step's block."""
        index = self.curriculum.stage_index(step)
        rows = packed_rows(self.curriculum.stages[index], step - self.curriculum.steps_before[index])
        return Origin(step, self._stage_rows(index).beyond(rows - self._before_origin(index)).tolist())

    def _row(self, index: int, row: int) -> Row:
        stage = self.curriculum.stages[index]
        made_up = synthetic_rows(stage, row)
        if synthetic_rows(stage, row + 1) == made_up:
            pieces = self._stage_rows(index).row(row - made_up - self._before_origin(index))
            return Row(self.store.tokens, *pieces, self.store.media)
        rng = np.random.default_rng([self.seed, index, row, SYNTHETIC_STREAM])
        sample = self._tasks.sample(stage.tasks[made_up % len(stage.tasks)], stage.length, rng)
        return Row(sample.tokens, np.array([0]), np.array([stage.length]))

    def _before_origin(self, index: int) -> int:
        return packed_rows(
            self.curriculum.stages[index], max(self.origin.step - self.curriculum.steps_before[index], 0)
        )

    def _stage_rows(self, index: int) -> StageRows:
        if index not in self._stages:
            stage, first = self.curriculum.stages[index], self.curriculum.steps_before[index] < max(self.origin.step, 1)
            start = np.array(self.origin.places, np.int64) if first else self._stage_rows(index - 1).end
            rows, seed = packed_rows(stage, stage.steps) - self._before_origin(index), [self.seed, index]
            self._stages[index] = StageRows(
                self.pools, self.shares[index], start, rows, stage.length, seed, self.store.media
            )
        return self._stages[index]
