"""Tokenisers, and files that are already tokenised."""

import base64
import json
import struct

import numpy as np
import pytest
import tokenizers

from k3train.data import Curriculum, Loader
from k3train.data.config import Stage
from k3train.data.prepare import tokenizer, tokenizer_files
from k3train.errors import UserError
from tests.data.corpora import ideographs, prepared, prose, source_code, texts, write_jsonl

MARKED = "A marker <|endoftext|> or [EOS] is plain text.\n"
TEXTS = [prose(20_000, 0), ideographs(20_000, 0), source_code("textwrap"), MARKED, "1234567 \U0001f600\r\n"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return prepared(write_jsonl(tmp_path_factory.mktemp("bpe") / "a.jsonl", TEXTS), tokenizer="bpe:1000")


def rank_file(folder, pieces):
    folder.mkdir(exist_ok=True)
    lines = [f"{base64.b64encode(piece).decode()} {rank}\n" for rank, piece in enumerate(pieces)]
    (folder / "tiktoken.model").write_text("".join(lines))
    return str(folder / "tiktoken.model")


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A tiktoken file with ids past 16 bits: every byte and pair of bytes, and then one word."""
    pieces = [bytes([a]) for a in range(256)] + [bytes([a, b]) for a in range(256) for b in range(256)]
    return rank_file(tmp_path_factory.mktemp("large"), [*pieces, b"the"])


def test_a_trained_tokeniser_has_its_size_and_agrees_with_hugging_face(trained):
    reference = tokenizers.Tokenizer.from_file(str(trained.folder / "tokenizer/tokenizer.json"))
    reference.encode_special_tokens = True
    assert (trained.vocab_size, trained.end_of_text) == (1000, 999)
    assert [document.tolist() for document in trained.documents("train")] == [reference.encode(t).ids for t in TEXTS]
    assert trained.train_tokens < 0.7 * len("".join(TEXTS).encode())


def test_a_tokeniser_that_is_no_bpe_takes_the_slow_path_and_says_so(tmp_path, capsys):
    reference = tokenizers.SentencePieceUnigramTokenizer()
    reference.train_from_iterator(TEXTS[:1], 200, show_progress=False, special_tokens=["</s>"])
    reference.save(str(tmp_path / "unigram.json"))
    text = " ".join(TEXTS[0].split())
    store = prepared(write_jsonl(tmp_path / "a.jsonl", [text]), tokenizer=str(tmp_path / "unigram.json"))
    assert ids(store) == [reference.encode(text).ids]
    assert (texts(store), store.end_of_text) == ([" " + text], 0)
    assert "slower" in capsys.readouterr().err
    with pytest.raises(UserError, match="synthetic=0"):
        Loader(store, Curriculum([Stage(128, 1, 128, synthetic=1)]), 0)


def test_a_marker_written_in_a_document_is_no_boundary(trained):
    assert texts(trained) == TEXTS
    assert np.count_nonzero(trained.tokens == trained.end_of_text) == len(TEXTS) + 1


def test_labels_count_the_bytes_that_they_stand_for(tmp_path, trained):
    store = prepared(write_jsonl(tmp_path / "a.jsonl", TEXTS[1:2]), tokenizer=str(trained.folder / "tokenizer"))
    length = store.train_tokens
    assert Loader(store, Curriculum([Stage(length, 1, length)]), 0).batch(1, [0]).text_bytes == len(TEXTS[1].encode())


@pytest.mark.parametrize("kind", ["json", "tiktoken"])
def test_a_long_document_has_the_same_tokens_in_pieces_as_whole(tmp_path, monkeypatch, trained, large, kind):
    tokenizer_files.fetch(str(trained.folder / "tokenizer") if kind == "json" else large, tmp_path)
    encoder, text = tokenizer.Tokenizer(tmp_path), np.frombuffer("".join(TEXTS).encode(), np.uint8)
    (whole,) = encoder.encode_long(text)
    monkeypatch.setattr(tokenizer, "PIECE", 300)
    pieces = list(encoder.encode_long(text))
    assert np.array_equal(np.concatenate(pieces), whole)
    assert max(map(len, pieces)) < 1200


def test_k3s_tokeniser_reserves_ids_and_large_ones_round_trip(tmp_path, large):
    store = prepared(write_jsonl(tmp_path / "a.jsonl", ["the", *TEXTS]), tokenizer=large)
    assert (store.vocab_size, store.end_of_text) == (65793 + 256, 65793 + 1)
    assert store.tokens[:3].tolist() == [65794, 65792, 65794]
    assert texts(store) == ["the", *TEXTS]
    assert Loader(store, Curriculum([Stage(64, 1, 640)]), 0).batch(1, range(10)).tokens.min() >= 0


def test_k3s_end_of_text_is_read_from_its_config(tmp_path):
    rank_file(tmp_path / "k3", [bytes([a]) for a in range(256)])
    (tmp_path / "k3/tokenizer_config.json").write_text(
        json.dumps({"added_tokens_decoder": {"260": {"content": "[EOS]"}}})
    )
    assert prepared(write_jsonl(tmp_path / "a.jsonl", ["x"]), tokenizer=str(tmp_path / "k3")).end_of_text == 260


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("bpe:many", "bpe:258"),
        ("{}/missing.json", "does not exist"),
        ("{}/bad.json", "Cannot load"),
        ("{}", "not a tokeniser"),
    ],
)
def test_unusable_tokenisers_are_refused(tmp_path, name, message):
    (tmp_path / "bad.json").write_text("{}")
    with pytest.raises(UserError, match=message):
        prepared(write_jsonl(tmp_path / "a.jsonl", ["x"]), tokenizer=name.format(tmp_path))


def write_megatron(path, documents, dtype, code):
    """Each document is a list of sequences."""
    sequences = [sequence for document in documents for sequence in document]
    sizes = np.array([len(sequence) for sequence in sequences], "<i4")
    pointers = (np.cumsum(sizes) - sizes) * np.dtype(dtype).itemsize
    edges = np.cumsum([0, *map(len, documents)])
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(sizes), len(edges))
    path.with_suffix(".idx").write_bytes(header + sizes.tobytes() + pointers.tobytes() + edges.tobytes())
    np.concatenate(sequences).astype(dtype).tofile(path)
    return path


def ids(store):
    return [document.tolist() for document in store.documents("train")]


@pytest.mark.parametrize(("dtype", "code"), [("<u2", 8), ("<i4", 4)])
def test_megatron_sequences_join_into_documents(tmp_path, dtype, code):
    path = write_megatron(tmp_path / "a.bin", [[[1, 2], [3, 256]], [[4]], [[5, 6], [7]]], dtype, code)
    assert ids(prepared(path)) == ids(prepared(tmp_path)) == [[1, 2, 3], [4], [5, 6, 7]]


@pytest.mark.parametrize("header", [True, False])
def test_numpy_tokens_split_at_end_of_text(tmp_path, large, header):
    tokens = np.array([65792, 3, 65794, 65794, 9, 65794, 65000], np.uint32)
    np.save(tmp_path / "a.npy", tokens) if header else tokens.tofile(tmp_path / "a.npy")
    assert ids(prepared(tmp_path / "a.npy", tokenizer=large)) == [[65792, 3], [9], [65000]]


def test_numpy_tokens_that_another_id_separates_are_not_taken_for_one_document(tmp_path, large):
    np.save(tmp_path / "a.npy", np.array([65793, 3, 4, 65793, 9, 65793, 7]))
    with pytest.raises(UserError, match="set end_of_text=65793, or else 65794"):
        prepared(tmp_path / "a.npy", tokenizer=large)
    assert ids(prepared(tmp_path / "a.npy", tokenizer=large, end_of_text=65793)) == [[3, 4], [9], [7]]
    assert len(ids(prepared(tmp_path / "a.npy", tokenizer=large, end_of_text=65794))) == 1


def shortened(path, count):
    path.write_bytes(path.read_bytes()[:-count])


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("a.bin", lambda path: shortened(path, 2), "its index describes"),
        ("a.bin", lambda path: shortened(path.with_suffix(".idx"), 8), "truncated"),
        ("a.bin", lambda path: write_megatron(path, [[[1, 300]]], "<u2", 8), "token id 300"),
        ("a.bin", lambda path: write_megatron(path, [[[1, -4]]], "<i4", 4), "token id -4"),
        ("a.npy", lambda path: shortened(path, 8), r"Cannot read the token file .*a\.npy"),
        ("a.npy", lambda path: np.save(path, np.ones(4)), "not integers"),
        ("a.npy", lambda path: np.save(path, np.array([{}])), "Cannot read the token file"),
        ("a.npy", lambda path: path.write_bytes(b"\1\0\2"), "truncated"),
        ("a.npy", lambda path: np.arange(1, 9, dtype=np.uint32).tofile(path), "token_dtype"),
    ],
)
def test_damaged_token_files_are_refused(tmp_path, name, spoil, message):
    write_megatron(tmp_path / "a.bin", [[[1, 2, 3]]], "<u2", 8)
    np.save(tmp_path / "a.npy", np.arange(9))
    spoil(tmp_path / name)
    with pytest.raises(UserError, match=message):
        prepared(tmp_path / name)


def test_the_reason_that_the_hub_gives_is_passed_on(tmp_path, monkeypatch):
    def refuse(name, file):
        raise OSError(f"Access to {name} is restricted.")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)
    with pytest.raises(UserError, match=r"\(Access to some/model is restricted\)"):
        tokenizer_files.fetch("some/model", tmp_path)
