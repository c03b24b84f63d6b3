"""Chooses the held-out text, by content, from each source in proportion to its tokens."""

import numpy as np

LARGEST_SHARE = 0.02
FEWEST_DOCUMENTS = 8


def choose_held_out(sizes: np.ndarray, sources: np.ndarray, digests: np.ndarray, most: int) -> np.ndarray:
    """How many positions to hold out from the end of each document: none, all, or an excerpt.

    Whole documents are taken in the order of their digests, passing over those that would crowd out the others. A
    source with too few short documents, such as a single book, gives the ends of its long ones instead.
    """
    share = min(LARGEST_SHARE, most / sizes.sum())
    held = np.zeros_like(sizes)
    order = np.lexsort((digests, sources))
    for members in np.split(order, np.flatnonzero(np.diff(sources[order])) + 1):
        budget = int(share * sizes[members].sum())
        is_short = sizes[members] <= budget // FEWEST_DOCUMENTS
        short, long = members[is_short], members[~is_short][:FEWEST_DOCUMENTS]
        mostly_short = 4 * sizes[short].sum() >= sizes[members].sum()
        taken = short[np.cumsum(sizes[short]) <= (budget if mostly_short else share * sizes[short].sum())]
        held[taken] = sizes[taken]
        if not mostly_short:
            excerpts = np.minimum((budget - sizes[taken].sum()) // len(long), sizes[long] // 2)
            held[long] = np.where(excerpts > 1, excerpts, 0)
    return held
