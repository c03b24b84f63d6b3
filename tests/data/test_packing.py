import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from k3train.data.arrays import bounds, ranges
from k3train.data.packing import pack


def packed(sizes, rows, length):
    sizes = np.array(sizes, np.int64)
    return pack(bounds(sizes)[:-1], sizes, sizes <= length, rows, length, np.random.default_rng(0))


@settings(max_examples=200)
@given(st.lists(st.integers(1, 6) | st.integers(1, 400)), st.integers(1, 200), st.integers(0, 5))
def test_every_token_is_packed_once_and_cuts_are_owned_up_to(sizes, length, spare_rows):
    rows = -(-sum(sizes) // length) + spare_rows
    packing = packed(sizes, rows, length)
    assert np.array_equal(np.sort(ranges(packing.starts, packing.sizes)), np.arange(sum(sizes)))
    assert all(packing.row(row)[1].sum() <= length for row in range(rows))
    pieces = set(zip(packing.starts.tolist(), packing.sizes.tolist(), strict=True))
    documents = zip(bounds(np.array(sizes, int)).tolist(), sizes, strict=False)
    cut = sum(size for start, size in documents if size <= length and (start, size) not in pieces)
    assert cut <= packing.overflow
    starts = bounds(np.array(sizes, int))
    owner = np.searchsorted(starts, packing.starts, side="right")
    assert (packing.starts + packing.sizes <= starts[owner]).all()


def test_best_fit_finds_the_tight_packing_that_arrival_order_misses():
    packing = packed([30, 30, 40, 60, 70, 70], rows=3, length=100)
    assert sorted(sorted(packing.row(row)[1]) for row in range(3)) == [[30, 70], [30, 70], [40, 60]]


def test_spare_room_does_not_gather_in_empty_rows():
    packing = packed([50] * 1900, rows=100, length=1000)
    assert min(packing.row(row)[1].sum() for row in range(100)) >= 300
