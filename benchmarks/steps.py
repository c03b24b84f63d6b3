"""Whole models. Our side is the real training loop on real text; the peer steps on random tokens, with no loader."""

import statistics
import sysconfig
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path

import torch

from benchmarks.timing import Figures, Work, activation_gib, as_graph, millis, peer, print_kernels, release
from k3train.config.load import load_recipe
from k3train.config.model import ModelConfig
from k3train.model.packing import Packing
from k3train.model.stack import K3
from k3train.model.weights import initialise, install
from k3train.ops import dispatch
from k3train.ops.grads import attach_sum
from k3train.train.batches import micro_batches
from k3train.train.loop import steps
from k3train.train.setup import started
from k3train.train.warm_up import compile_ahead

CUDA = torch.device("cuda")
PEER_TOKENS = 32_768  # of its micro-batch, or one longer row; both sides' memory is measured at that size
UNTUNED = (
    "model={vocab:32000,hidden:768,layers:5,block:2,kda_heads:10,mla_heads:10,q_rank:192,kv_rank:96,"
    "dense_width:3072,latent:384,expert_width:640,experts:96,top_k:6}"
)


def peer_micro_batch(shape: object) -> tuple[torch.nn.Module, Work]:
    stock = peer()
    with CUDA:
        model = stock.K3(shape).bfloat16()
        tokens = torch.randint(shape.vocab, (shape.sequences, shape.length + 1))
    for sublayer in model.sublayers:
        if not isinstance(sublayer, stock.Kda):
            sublayer.compile(dynamic=False)
    return model, lambda: model(tokens).backward()


def compile_ours(config: ModelConfig, fp8: bool) -> None:
    with dispatch.forced("fp8" if fp8 else None):
        compile_ahead(config, CUDA)


@dataclass
class Step:
    recipe: str
    warming_gib: int  # of the peer
    steps: int  # the later half are timed
    settings: Sequence[str] = ()
    whole_rows: bool = True
    peer: str | None = None  # another case whose peer this one shares
    shape: str | None = None  # the peer's, if it is not the recipe's

    def warm(self, side: str) -> None:
        """The peer compiles on a few layers, which leaves the card's memory to others."""
        if side == "ours":
            recipe = load_recipe([f"recipe={self.recipe}", *self.settings])
            compile_ours(recipe.model, recipe.precision == "fp8")
            return
        shape = peer().SHAPES[self.shape or self.recipe]
        peer_micro_batch(replace(shape, mixers="KMKK", block=1))[1]()  # as many AttnRes sources as the whole has
        model, _ = peer_micro_batch(shape)
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        peer().optimizer_step(model)()

    def measure(self, side: str, list_kernels: bool) -> Figures:
        if side == "ours":
            return self.train(self.steps, list_kernels)
        shape = peer().SHAPES[self.shape or self.recipe]
        (model, micro_batch), wrap = peer_micro_batch(shape), as_graph if shape.graphed else lambda work: work
        micro_batch()
        memory = activation_gib(micro_batch)
        micro_ms = millis(wrap(micro_batch)) * shape.step_tokens / (shape.sequences * shape.length)
        update = peer().optimizer_step(model)
        update()
        return {"ms": micro_ms + millis(wrap(update)), "activation GiB": memory}

    def train(self, count: int, list_kernels: bool) -> Figures:
        with tempfile.TemporaryDirectory() as folder:
            text = Path(folder, "text.txt")  # the standard library as one document, so that each row is one piece of it
            text.write_bytes(b"".join(map(Path.read_bytes, sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))))
            arguments = [f"recipe={self.recipe}", f"run.dir={folder}/run", *self.settings]
            arguments += [f"data.path={text}", f"data.cache={folder}"] if self.whole_rows else []
            with started(load_recipe(arguments)) as run:
                run.saver.wait()
                loop = steps(run, lambda: False)
                rows = list(islice(loop, count))[count // 2 :]
                after_saving = list(islice(loop, 4 * (count in run.recipe.checkpoint.milestones)))
                trainer, micros = run.trainer, run.batch(count)
                if list_kernels:
                    print_kernels(f"{self.recipe}, one micro-batch", lambda: trainer.gradients(micros[:1]))
                    outcome = trainer.gradients(micros[:1])
                    print_kernels(f"{self.recipe}, the update", lambda: trainer.update(outcome, lr=0), 12)
                trainer.graphs.free()
                trainer.graphs.enabled = False
                rows_of_peer = max(PEER_TOKENS // micros[0].row, 1)
                small = micro_batches(partial(run.loader.batch, count), rows_of_peer, rows_of_peer, run.mesh, cp=1)
                memory = activation_gib(lambda: trainer.gradients(small))
        rate, mfu = (statistics.median(row[name] for row in rows) for name in ("tokens_per_s", "mfu"))
        batch = run.curriculum.stages[0].batch
        figures = {"ms": 1e3 * batch / rate, "activation GiB": memory, "thousand tokens/s": rate / 1e3, "MFU": mfu}
        if after_saving:
            figures["s lost to a save"] = sum(batch / row["tokens_per_s"] - batch / rate for row in after_saving)
        return figures


@dataclass
class Slice:
    """Four layers at the released widths, forward and backward only: their optimiser state would not fit."""

    path: dispatch.Path = "kernel"
    warming_gib: int = 26
    peer: str | None = None

    @property
    def config(self) -> ModelConfig:
        released = load_recipe(["recipe=k3_2p8t", "model.mtp=false", "model.vision.layers=0"]).model
        return replace(released, vocab=8192, layers=4, experts=28, block=2, dense_layers=0)

    def micro_batch(self, side: str) -> Work:
        if side == "peer":
            return peer_micro_batch(peer().SHAPES["k3_slice"])[1]
        model, weights = K3(self.config), {}
        for name, declared in model.declared.items():
            initialise(master := torch.empty(declared.shape, device=CUDA), 0, name, declared.init, 0.02, seed=0)
            weights[name] = master if declared.role.wide else master.bfloat16()
        install(model, weights, CUDA, torch.float32)
        for parameter in model.parameters():
            attach_sum(parameter, torch.zeros_like(parameter, dtype=torch.float32))
        tokens = torch.randint(8192, (8193,), dtype=torch.int32, device=CUDA)
        in_path = dispatch.forced(self.path)
        return in_path(lambda: model(tokens[:-1], tokens[1:], Packing.of_rows(1, 8192, CUDA)).backward())

    def warm(self, side: str) -> None:
        if side == "ours":
            compile_ours(self.config, self.path == "fp8")
        else:
            peer_micro_batch(replace(peer().SHAPES["k3_slice"], mixers="KM"))[1]()

    def measure(self, side: str, list_kernels: bool) -> Figures:
        work = self.micro_batch(side)
        work()
        release()
        if list_kernels and side == "ours":
            print_kernels("k3_slice", work, 20)
        return {"ms": millis(work), "activation GiB": activation_gib(work)}


def untuned(length: int) -> Step:
    settings = UNTUNED, f"curriculum.stages=[{{length:{length},batch:262144,tokens:262144000}}]"
    return Step("k3_1b", 20, steps=6, settings=settings, shape=f"untuned {length // 1024}K")


STEPS = {
    "untuned step, rows of 4K": untuned(4096),
    "untuned step, rows of 64K": untuned(65_536),
    "step k3_1b": Step("k3_1b", 26, steps=6),
    "step k3_1b, packed documents": Step(
        "k3_1b", 10, steps=6, settings=["checkpoint.milestones=[6]"], whole_rows=False, peer="step k3_1b"
    ),
    "step k3_proxy": Step("k3_proxy", 3, steps=100),
    "step k3_slice": Slice(),
    "step k3_1b, fp8": Step("k3_1b", 10, steps=6, settings=["precision=fp8"], peer="step k3_1b"),
    "step k3_slice, fp8": Slice("fp8", peer="step k3_slice"),
}
