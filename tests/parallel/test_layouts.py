"""Every layout against one process: loss, every gradient, the router bias and the weights, over three steps."""

from itertools import combinations

import pytest
import torch

from k3train.train import engine
from k3train.train.verify import report, verify
from tests.ops.compare import needs_gpu
from tests.ranks import on_ranks
from tests.support import tiny

# Awkward on purpose: rows, lengths, heads and widths that few group sizes divide; a last stage of one row, which leaves
# ranks with padding alone; stages that end inside a block; thresholds low enough that both kinds of clipping act.
AWKWARD = (
    "curriculum.stages=[{length:13,batch:91,tokens:91},{length:35,batch:105,tokens:105},{length:101,batch:101,tokens:101}]",
    *("model.layers=8", "model.experts=12", "model.mla_heads=3", "model.kda_heads=2"),
    *("optim.clip_norm=0.1", "optim.clip_logit=3", "run.micro_batch=150"),
)


def layout(**sizes):
    """Ranks and settings. `dp` and `fsdp` are replicated and sharded data parallelism; `ep` adds ranks of its own."""
    ranks = sizes.pop("ranks", 0)
    dp, fsdp = sizes.pop("dp", 1), sizes.pop("fsdp", 1)
    ranks = ranks or dp * fsdp * sizes.get("pp", 1) * sizes.get("ep", 1) * sizes.get("cp", 1)
    settings = [f"parallel.{name}={size}".replace(" ", "") for name, size in ({"shard": fsdp} | sizes).items()]
    return pytest.param(ranks, settings, id=f"{ranks} ranks, " + " ".join(settings).replace("parallel.", ""))


AXES = ("dp", "fsdp", "pp", "ep", "cp")
EVERYTHING = [layout(pp=2, ep=2, cp=2, shard=0, ranks=8), layout(pp=2, interleave=2, ep=2, cp=2, shard=4, ranks=16)]
LAYOUTS = [
    *(layout(**{axis: size}) for axis in AXES for size in (2, 3, 4)),
    *(layout(**dict.fromkeys(pair, 2)) for pair in combinations(AXES, 2)),
    layout(pp=2, interleave=4),
    layout(pp=3, interleave=2),
    layout(ep=2, shard=0, balanced=False, ranks=4),
    layout(cp=[1, 4, 2], shard=0, ranks=4),
    *EVERYTHING,
]


def assert_equal(differences):
    assert {difference.kind for difference in differences} >= {"figure", "gradient"}
    assert all(difference.within_limit for difference in differences), report(differences)


@pytest.mark.parametrize(("ranks", "settings"), LAYOUTS)
@pytest.mark.parametrize("precision", ["fp64", "fp32"])
def test_the_layout_equals_one_process(corpus, ranks, settings, precision):
    # Large weights magnify mistakes. They magnify rounding too, past fp32's limit even between two single processes.
    weights = ["model.init_std=0.1"] if precision == "fp64" else []
    recipe = tiny(f"data.path={corpus}", f"precision={precision}", *AWKWARD, *weights, *settings)
    assert_equal(on_ranks(ranks, verify, recipe)[0])


@needs_gpu
@pytest.mark.parametrize(
    ("ranks", "settings"), [EVERYTHING[0], *(layout(**{axis: 2}) for axis in AXES), layout(ep=2, transport="symmetric")]
)
def test_the_kernels_over_nccl(ranks, settings):
    stages = "curriculum.stages=[{length:1024,batch:8192,tokens:24576}]"
    differences = on_ranks(ranks, verify, tiny("model=k3_small", "run.device=cuda", stages, *settings))[0]
    print(report(differences))
    assert_equal(differences)


def verify_with_averaged_gradients(recipe):
    reduce = engine.Engine.reduce_grads

    def averaging(self):
        torch._foreach_div_([bucket.grad for bucket in self.buckets if bucket.role.routed], self.mesh.world.size)
        return reduce(self)

    engine.Engine.reduce_grads = averaging
    return verify(recipe)


@pytest.mark.parametrize("precision", ["fp64", "bf16"])
def test_a_wrong_scale_is_caught(corpus, precision):
    recipe = tiny(f"data.path={corpus}", f"precision={precision}", "model.layers=2")
    differences = on_ranks(2, verify_with_averaged_gradients, recipe)[0]
    wrong = {d.name for d in differences if (d.step, d.kind) == (1, "gradient") and not d.within_limit}
    assert wrong == {"layers.1.ffn.routed.gate_up", "layers.1.ffn.routed.down"}
    assert "DIFFERENT" in report(differences)
