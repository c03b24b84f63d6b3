"""Decoding on the cache against the whole forward pass, sampling, and the command."""

import shutil
from functools import cache
from itertools import pairwise

import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from k3train.config.generate import GenerateConfig
from k3train.data.vocabulary import Vocabulary
from k3train.errors import UserError
from k3train.evaluate import decoding
from k3train.evaluate.decoding import Decoder
from k3train.evaluate.generation import continuation, probabilities
from k3train.launch import export, generate
from k3train.model.packing import Packing
from k3train.model.pretrained import LanguageModel
from k3train.parallel.mesh import Mesh
from k3train.train.loop import pretrain
from tests.ops.compare import needs_gpu, relative_rms
from tests.support import tiny, tiny_trainer

CPU = torch.device("cpu")
TOKENS = torch.randint(256, (90,), generator=torch.Generator().manual_seed(0))


@cache
def model():
    return tiny_trainer("model.layers=5", dtype=torch.float32).parts[0].eval().requires_grad_(False)


@settings(max_examples=8)
@given(st.integers(1, 84), st.integers(2, 100))
def test_cached_logits_are_the_whole_passes(prompt, chunk):
    decoder, whole = Decoder(model(), Packing.of_rows(1, 90, CPU)), LanguageModel(model())(TOKENS[None])[0]
    read = torch.cat(list(decoder.read(TOKENS[:prompt], chunk))) @ model().head.T
    decoded = torch.stack([decoder.logits(token) for token in TOKENS[prompt : prompt + 6].split(1)])
    torch.testing.assert_close(torch.cat([read, decoded]), whole[: prompt + 6], rtol=0, atol=1e-4)


@needs_gpu
def test_decoding_on_the_kernels():
    """In bf16, on fixed routes, it is as near to the whole pass in fp32 as the whole pass in bf16 is."""
    tokens, cuda = torch.randint(256, (1200,), device="cuda"), torch.device("cuda:0")
    exact, fast = (
        tiny_trainer("model=k3_small", "model.init_std=0.05", dtype=dtype, mesh=Mesh.alone(cuda)).parts[0].eval()
        for dtype in (torch.float32, torch.bfloat16)
    )
    for name, buffer in (*exact.named_buffers(), *fast.named_buffers()):
        if name.endswith("ffn.bias"):
            buffer[: fast.config.top_k] = 2
    decoder = Decoder(fast, Packing.of_rows(1, 1200, cuda))
    decoded = torch.stack([decoder.logits(piece, 500) for piece in tokens.split([1181, *[1] * 19])])
    expected, whole = (LanguageModel(k3)(tokens[None])[0, -20:] for k3 in (exact, fast))
    assert relative_rms(decoded, expected) < 1.2 * relative_rms(whole, expected)


def test_a_new_document_forgets_the_cache():
    decoder = Decoder(model(), Packing.of_rows(2, 10, CPU))
    read = [next(decoder.read(TOKENS[start:stop])) for start, stop in pairwise([0, 9, 10, 11, 15, 16])]
    alone = LanguageModel(model())(TOKENS[None, 10:16])[0]
    torch.testing.assert_close(torch.cat(read[2:]) @ model().head.T, alone, rtol=0, atol=1e-4)


def test_the_cache_stays_compressed(monkeypatch):
    decoder = Decoder(model(), Packing.of_rows(1, 90, CPU))
    decoder.logits(TOKENS[:80])
    monkeypatch.delattr(decoding, "latent_attention")  # which expands it
    decoder.logits(TOKENS[80:81])
    assert [x.shape for x in decoder.latents.values()] == [(90, 16 + 8)] * 2
    kept = [x.untyped_storage().nbytes() for carry in decoder.cache.carries.values() for x in carry]
    assert kept == [4 * 16 * 16 * 4, 3 * 3 * 4 * 16 * 4] * 3


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1e-320}, [0, 1, 0, 0]),
        ({"top_k": 3}, [0, 4, 2, 3]),
        ({"top_k": 9}, [1, 4, 2, 3]),
        ({"top_p": 0.69}, [0, 4, 0, 3]),
        ({"top_p": 1e-9}, [0, 1, 0, 0]),
    ],
)
def test_sampling_settings(given, expected):
    chances = probabilities(torch.tensor([1.0, 4, 2, 3]).log(), GenerateConfig(**{"top_p": 1} | given))
    assert (chances / chances.sum()).tolist() == pytest.approx([share / sum(expected) for share in expected])


def drawn(end_of_text, special=(), **given):
    """From a vocabulary of 100, which is fewer than the model's rows."""
    pieces = pa.array([b"" if token in (end_of_text, *special) else b"a" for token in range(100)], pa.large_binary())
    return list(continuation(model(), TOKENS[:5], Vocabulary(pieces, end_of_text), GenerateConfig(tokens=8, **given)))


def test_greedy_text_follows_the_logits_within_the_vocabulary_up_to_end_of_text():
    tokens = drawn(0, temperature=0)
    logits = LanguageModel(model())(torch.cat([TOKENS[:5], torch.tensor(tokens)])[None])[0]
    assert tokens == logits[4:-1, :100].argmax(1).tolist()
    assert drawn(tokens[5], temperature=0) == tokens[: tokens.index(tokens[5])]


@pytest.mark.parametrize("temperature", [0, 1, 100])
def test_tokens_that_stand_for_no_text_are_never_drawn(temperature):
    """Such as the markers of an image, which a model with a tower has learned to expect."""
    tokens = drawn(0, special=range(20, 100), temperature=temperature, top_p=1)
    assert tokens and max(tokens) < 20


@pytest.fixture(scope="module")
def run(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("generation") / "run"
    pretrain(tiny(f"data.path={corpus}", f"run.dir={folder}", "model.layers=2", "run.stop_step=6"))
    return folder


def test_the_command(run, tmp_path, capsys):
    def text(*arguments, folder=run):
        capsys.readouterr()
        generate.main([f"run.dir={folder}", "tokens=12", *arguments])
        return capsys.readouterr().out

    prompt, file = "[é, ${x}\n'=]", tmp_path / "prompt.txt"
    first = text(f"prompt={prompt}")
    assert first.startswith(prompt) and len(first) > len(prompt) + 1
    file.write_text(prompt, "utf-8-sig", newline="\r\n")
    assert first == text(f"prompt_file={file}", "chunk=3") != text(f"prompt={prompt}", "seed=1")
    export.main([f"run.dir={run}", f"output={tmp_path / 'export'}"])
    assert text("temperature=0") == text("temperature=0", folder=tmp_path / "export") != "\n"


def test_a_run_writes_the_same_text_once_its_store_is_gone(corpus, tmp_path, capsys):
    data = f"data.path={corpus}", f"data.cache={tmp_path / 'cache'}", "data.tokenizer=bpe:270"
    pretrain(tiny(*data, f"run.dir={tmp_path / 'run'}", "model.layers=2", "run.stop_step=1"))
    arguments = [f"run.dir={tmp_path / 'run'}", "prompt=the", "tokens=8"]
    capsys.readouterr()
    generate.main(arguments)
    before = capsys.readouterr().out
    shutil.rmtree(tmp_path / "cache")
    generate.main(arguments)
    assert capsys.readouterr().out == before


def test_a_terminal_gets_no_control_characters(run, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    generate.main([f"run.dir={run}", "prompt=a\x1b[2J\tb\n", "tokens=60", "temperature=100"])
    shown = capsys.readouterr().out
    assert shown.startswith("a\ufffd[2J\tb\n") and all(c >= " " or c in "\t\n" for c in shown)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["top_p=0"], "top_p=0.0 is out of range"),
        (["temperature=nan"], "temperature=nan is out of range"),
        (["tokens=0"], "tokens=0 is out of range"),
        (["prompt=a", "prompt_file=b"], "leave one out"),
        (["prompt_file=no such file"], "cannot be read"),
        (["prompt=\udcff"], "not UTF-8"),
        (["prompt_file=/dev/zero"], "more than 16,777,216 characters"),
    ],
)
def test_mistakes_are_named(run, arguments, message):
    with pytest.raises(UserError, match=message):
        generate.main([f"run.dir={run}", *arguments])
