import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given
from hypothesis import strategies as st

from k3train.ops import card
from k3train.ops.dispatch import forced
from k3train.ops.experts import access, kernel, reference, tiles
from k3train.ops.experts.groups import group_pairs
from k3train.ops.experts.tiles import TILE
from k3train.ops.gates.reference import situ_glu
from k3train.ops.grads import attach_sum
from tests.ops.compare import DEVICE, DTYPE, GPU, assert_matches, draw, errors, needs_gpu, relative_rms

CAPS = (4.0, 25.0)
ROUTINGS = ["even", "skewed", "one expert", "some absent"]


def routes(routing, tokens, experts, top_k):
    chosen = torch.randint(experts, (tokens, top_k), dtype=torch.int32, device=DEVICE)
    chance = torch.rand(tokens, top_k, device=DEVICE)
    return {
        "even": chosen,
        "skewed": (experts * chance**8).int(),
        "one expert": torch.full_like(chosen, experts // 2),
        "some absent": chosen.masked_fill(chance < 0.5, -1),
        "all absent": torch.full_like(chosen, -1),
    }[routing]


def case(tokens, latent, width, experts, top_k, routing="even", dtype=DTYPE):
    return {
        "x": draw(tokens, latent, dtype=dtype),
        "weights": draw(tokens, top_k, dtype=torch.promote_types(dtype, torch.float32)),
        "chosen": routes(routing, tokens, experts, top_k),
        "gate_up": draw(experts, 2 * width, latent, scale=3 * latent**-0.5, dtype=dtype),
        "down": draw(experts, latent, width, scale=width**-0.5, dtype=dtype),
        "caps": CAPS,
    }


@pytest.mark.parametrize("routing", ROUTINGS)
def test_reference_is_the_formula_in_fp64(routing):
    x, weights, chosen, gate_up, down, _ = case(11, 8, 6, 5, 3, routing, torch.float64).values()
    outputs = [
        [p * (down[e] @ situ_glu(gate_up[e] @ z, CAPS)) for p, e in zip(shares, ids, strict=True) if e >= 0]
        for z, shares, ids in zip(x, weights, chosen.tolist(), strict=True)
    ]
    expected = torch.stack([sum(terms, x.new_zeros(8)) for terms in outputs])
    assert relative_rms(reference.experts(x, weights, chosen, gate_up, down, CAPS), expected) < 1e-14


@given(st.sampled_from([*ROUTINGS, "all absent"]), st.integers(0, 400), st.sampled_from([1, 5, 32, 896]))
def test_grouping_is_a_stable_sort_padded_to_whole_tiles(routing, tokens, experts):
    chosen, weights = routes(routing, tokens, experts, 3), torch.rand(tokens, 3, device=DEVICE)
    groups, pairs, owners, edges = group_pairs(chosen, weights, experts, int((chosen >= 0).sum())), [], [], [0]
    for expert in range(experts):
        own = (chosen.flatten() == expert).nonzero().flatten().tolist()
        pairs += own + [None] * (-len(own) % TILE.value)
        edges.append(len(pairs) // TILE.value)
        owners += [expert] * (edges[-1] - edges[-2])
    assert groups.edges.tolist() == edges
    assert groups.expert_of_tile[: edges[-1]].tolist() == owners
    row_of, weight_of = {pair: row for row, pair in enumerate(pairs)}, dict(enumerate(weights.flatten().tolist()))
    assert groups.row_of_pair.flatten().tolist() == [row_of.get(pair, -1) for pair in range(chosen.numel())]
    assert groups.weight_of_row[: len(pairs)].tolist() == [weight_of.get(pair, 0) for pair in pairs]
    sources = [pairs[row - row % TILE.value] if pair is None else pair for row, pair in enumerate(pairs)]
    assert groups.token_of_row[: len(pairs)].tolist() == [pair // 3 for pair in sources]


@pytest.mark.parametrize("routing", [*ROUTINGS, "all absent"])
def test_kernel_under_any_routing(routing):
    assert_matches(kernel.experts, reference.experts, case(700, 40, 24, 7, 3, routing))


@pytest.mark.parametrize("shape", [(0, 16, 16, 2, 2), (1, 136, 72, 3, 8), (200, 8, 8, 3, 1), (90, 264, 136, 2, 2)])
def test_kernel_at_awkward_sizes(shape):
    assert_matches(kernel.experts, reference.experts, case(*shape))


def test_blocks_are_each_visited_once():
    @triton.jit
    def visit(visits, down, ACROSS: tl.constexpr):
        row, column = tiles.block_at(tl.program_id(0), down, ACROSS)
        tl.atomic_add(visits + row * ACROSS + column, 1)

    for down, across in (3, 2), (19, 9), (5, 11):
        visits = torch.zeros(down * across, dtype=torch.int32, device=DEVICE)
        visit[(down * across,)](visits, down, across)
        assert (visits == 1).all()


@pytest.mark.parametrize("rank", [*range(max(map(len, tiles.HOPPER.values()))), "portable"])
def test_every_tiling(rank, monkeypatch):
    if rank == "portable":
        other = card.ASSUMED._replace(hopper=False)
        for module in access, tiles:
            monkeypatch.setattr(module, "card", lambda _: other)
    else:
        for product, choices in tiles.HOPPER.items():
            monkeypatch.setitem(tiles.HOPPER, product, [choices[rank % len(choices)]])
    shape = (9000, 328, 264, 5, 4) if GPU else (90, 72, 264, 2, 2)
    assert_matches(kernel.experts, reference.experts, case(*shape, "skewed"))


@needs_gpu
@pytest.mark.parametrize("routing", ["skewed", "some absent"])
@pytest.mark.parametrize(
    "shape", [(8191, 64, 64, 16, 4), (8191, 192, 192, 64, 4), (8191, 512, 512, 128, 8), (1023, 3584, 3072, 4, 4)]
)
def test_kernel_at_real_sizes(shape, routing):
    assert_matches(kernel.experts, reference.experts, case(*shape, routing))


@needs_gpu
@pytest.mark.parametrize("shape", [(1023, 3584, 3072, 4, 4), (1023, 2064, 2096, 4, 4)])
def test_fp8_errs_by_its_rounding_alone(shape):
    inputs = case(*shape, "some absent")
    for name in "x", "gate_up", "down":  # rows of unequal size, so that each needs its own scale
        inputs[name].data *= 0.2 + torch.rand_like(inputs[name][..., :1])
    with forced("fp8"):
        found = errors(kernel.experts, reference.experts, inputs)
    print(found)
    assert all(0.02 < error < 0.09 for error in found.values())  # up to three products in a row, at about 0.04 each


def test_kernel_adds_into_lasting_gradient_sums():
    inputs = case(50, 16, 24, 3, 2)
    matrices = inputs["gate_up"], inputs["down"]
    for matrix in matrices:
        attach_sum(matrix, torch.zeros_like(matrix, dtype=torch.float32))
    kernel.experts(**inputs).sum().backward()
    once = [matrix.grad.clone() for matrix in matrices]
    kernel.experts(**inputs).sum().backward()
    for matrix, grad in zip(matrices, once, strict=True):
        assert grad.any() and torch.equal(matrix.grad, 2 * grad)


@pytest.mark.parametrize("experts", [reference.experts, kernel.experts], ids=["reference", "kernel"])
@pytest.mark.parametrize("routing", ["some absent", "one expert"])
def test_borrowed_experts_continue_the_stack(experts, routing):
    def in_two_stacks(gate_up, down, **rest):
        pairs = int((rest["chosen"] >= 0).sum())
        return experts(gate_up=gate_up[:3], down=down[:3], borrowed=(gate_up[3:], down[3:]), pairs=pairs, **rest)

    inputs = case(500, 40, 24, 6, 3, routing)
    inputs["chosen"][:30, 0] = 1
    assert_matches(in_two_stacks, reference.experts, inputs)


def test_tokens_and_experts_without_pairs_may_hold_nan():
    inputs = case(50, 16, 24, 3, 2)
    inputs["chosen"][inputs["chosen"] == 1] = -1
    inputs["gate_up"].data[1], inputs["down"].data[1] = torch.nan, torch.nan
    inputs["chosen"][::7], inputs["x"].data[::7], inputs["weights"].data[::7] = -1, torch.nan, torch.nan
    assert_matches(kernel.experts, reference.experts, inputs)


@needs_gpu
def test_kernel_past_2_to_the_31_elements():
    crowd = case(2**19 + 2**12, 512, 512, 16, 8)

    def behind_the_crowd(**inputs):
        joined = {name: torch.cat([crowd[name].detach(), inputs[name]]) for name in ("x", "weights", "chosen")}
        return kernel.experts(**inputs | joined)[len(crowd["x"]) :]

    assert_matches(behind_the_crowd, reference.experts, case(3000, 512, 512, 16, 8))


def test_kernel_refuses_unaligned_widths():
    with pytest.raises(ValueError, match="multiples of 8, not 12 and 8"):
        kernel.experts(**case(4, 12, 8, 2, 1))
