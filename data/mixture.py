"""A stage's mixture as each pool's share of its tokens."""

from fnmatch import fnmatchcase

import numpy as np

from k3train.data.config import Share
from k3train.data.curriculum import Curriculum
from k3train.data.pools import Pool, bucket_edges
from k3train.errors import UserError


def pool_shares(pools: list[Pool], curriculum: Curriculum, index: int) -> np.ndarray:
    """Within one part of the mixture, pools count by their tokens, and long ones `upsample` times over."""
    stage = curriculum.stages[index]
    long = curriculum.previous_length(index)
    supply = np.array([pool.tokens * (stage.upsample if pool.longer_than >= long else 1.0) for pool in pools])
    shares = np.zeros(len(pools))
    for part in stage.mixture or [Share()]:
        for name, bound in (("longer_than", part.longer_than), ("up_to", part.up_to or 0)):
            if bound not in bucket_edges(curriculum):
                raise UserError(
                    f"The mixture of stage {index + 1} has {name}={bound}. "
                    "Use a power of two from 1024, or the length of a stage."
                )
        chosen = supply * [_belongs(pool, part) for pool in pools]
        if not chosen.any():
            longest = {pool.source: pool.up_to for pool in pools}
            raise UserError(
                f"No document matches {part} in the mixture of stage {index + 1}. Change that part. The sources are "
                + ", ".join(f"{source} (up to {size} tokens a document)" for source, size in longest.items())
            )
        needs = np.array([pool.needs for pool in pools]) * (chosen > 0)
        chosen *= needs <= stage.length
        room = max(other.length for other in curriculum.stages) if chosen.any() else stage.length
        if needs.max() > room:
            raise UserError(
                f"An image or clip of source {pools[needs.argmax()].source!r} takes {needs.max():,} positions, and "
                f"stage {index + 1} cannot read it in rows of {stage.length:,}. Use longer rows, or prepare the data "
                f"with media.max_patches={max(2 * room - 64, 16)}."
            )
        shares += part.weight * chosen / chosen.sum()
    return shares / shares.sum()


def _belongs(pool: Pool, part: Share) -> bool:
    in_range = pool.longer_than >= part.longer_than and pool.up_to <= (part.up_to or pool.up_to)
    return in_range and (pool.source == part.source or fnmatchcase(pool.source, part.source))
