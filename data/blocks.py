"""The rows that one stage takes from the store, made a block at a time.

Each block takes the next stretch of every pool's stream, packs it and shuffles the rows. All blocks but the last take
the same number of tokens, so any block can be made without those before it. Images and clips cannot be cut, so blocks
with them pack less evenly: the first few are each filled as far as they go, and set the pace for the rest.
"""

import sys
from functools import cached_property, lru_cache

import numpy as np

from k3train.data.media.items import Media
from k3train.data.packing import PackedRows, pack
from k3train.data.pools import Pool

SLACK = 0.003
"""The share of a block left free, since later blocks may pack a little worse than the one that was tried."""
FILLED_BLOCKS, DEVIATIONS = 12, 6
"""With media, later blocks take this many standard deviations less than the mean of those first ones."""


def block_rows(length: int) -> int:
    """Enough rows to mix many documents and to pack tightly, and few enough to pack in a moment."""
    return min(max((1 << 25) // length, 512), 1 << 15)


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

    def _make_block(self, block: int) -> PackedRows:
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

    def _pack(self, block: int, start: np.ndarray, end: np.ndarray, rows: int) -> PackedRows:
        runs = [pool.read(int(low), int(high)) for pool, low, high in zip(self.pools, start, end, strict=True)]
        starts, sizes = (np.concatenate(column) for column in zip(*runs, strict=True))
        whole = np.repeat([pool.up_to <= self.length for pool in self.pools], [len(run[0]) for run in runs])
        return pack(starts, sizes, whole, rows, self.length, np.random.default_rng([*self.seed, block]), self.media)
