import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from k3train.data import TokenStore, prepare_store
from k3train.data.config import DataConfig
from k3train.data.prepare.build import build, plan
from k3train.errors import UserError
from tests.data.corpora import prose, texts, write_jsonl


def cached(tmp_path, path, **settings):
    return prepare_store(DataConfig(path=path and str(path), cache=str(tmp_path / "cache"), **settings), 1000)


def test_the_built_in_corpus_is_python_source_with_many_held_out_files(tmp_path):
    store = TokenStore(cached(tmp_path, None))
    assert store.vocab_size == 257
    assert store.train_tokens > 10_000_000
    assert 0.01 < store.held_out_tokens / store.train_tokens < 0.021
    held_out = texts(store, "held_out")
    assert len(held_out) > 16
    assert sum("import " in text for text in held_out) > len(held_out) / 2


def test_a_single_file_holds_out_its_end(tmp_path):
    text = prose(50_000, 0)
    (tmp_path / "book.txt").write_text(text)
    store = TokenStore(cached(tmp_path, tmp_path / "book.txt"))
    assert texts(store)[0] + texts(store, "held_out")[0] == text
    assert store.held_out_tokens == pytest.approx(0.02 * len(text), abs=2)


def test_the_held_out_split_follows_content_and_not_order(tmp_path):
    documents = [prose(300, seed) for seed in range(1000)]
    stores = [
        TokenStore(cached(tmp_path, write_jsonl(tmp_path / name / "all.jsonl", order), held_out_tokens=4000))
        for name, order in (("forward", documents), ("backward", documents[::-1]))
    ]
    assert set(texts(stores[0], "held_out")) == set(texts(stores[1], "held_out"))
    assert 3500 < stores[0].held_out_tokens <= 4000
    assert sorted(texts(stores[0]) + texts(stores[0], "held_out")) == sorted(documents)


def test_the_cache_is_reused_until_the_input_changes(tmp_path):
    path = write_jsonl(tmp_path / "in" / "a.jsonl", [prose(500, 0)])
    with ThreadPoolExecutor(3) as pool:
        (folder,) = set(pool.map(lambda _: cached(tmp_path, path), range(3)))
    first, written = TokenStore(folder), (folder / "tokens.bin").stat().st_mtime_ns
    assert cached(tmp_path, path) == cached(tmp_path, folder) == folder
    assert (folder / "tokens.bin").stat().st_mtime_ns == written
    write_jsonl(path, [prose(500, 1)])
    assert TokenStore(cached(tmp_path, path)).fingerprint != first.fingerprint


def test_an_edited_scorer_makes_a_new_store(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    path, folders = write_jsonl(tmp_path / "a.jsonl", ["One."]), set()
    for score in (1, 2):
        (tmp_path / "edited_scorer.py").write_text(f"def score(texts):\n    return [{score}] * len(texts)\n")
        folders.add(cached(tmp_path, path, scorer="edited_scorer:score"))
    assert len(folders) == 2


def test_a_prepared_store_does_not_ignore_a_held_out_set(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["One."])
    with pytest.raises(UserError, match="already has its held-out split"):
        cached(tmp_path, cached(tmp_path, path), held_out_path=str(path))


@pytest.mark.parametrize(("name", "message"), [("missing", "does not exist"), ("empty", "is empty")])
def test_a_missing_or_empty_path_is_refused(tmp_path, name, message):
    (tmp_path / "empty").mkdir()
    with pytest.raises(UserError, match=message):
        cached(tmp_path, tmp_path / name)
    assert not (tmp_path / "cache").exists()


def test_a_first_preparation_says_what_it_left_out(tmp_path, capsys):
    cached(tmp_path, write_jsonl(tmp_path / "a.jsonl", ["One.", {"text": None}, "Two."]))
    assert "bad_record: 1, such as a.jsonl:2" in capsys.readouterr().err


def test_a_store_of_format_version_1_opens():
    store = TokenStore(Path(__file__).parent / "stores/version-1")
    assert (texts(store), texts(store, "held_out")) == (["One.", "Two."], ["Three."])


def test_a_truncated_store_is_refused(tmp_path):
    folder = cached(tmp_path, write_jsonl(tmp_path / "a.jsonl", [prose(500, 0)]))
    (folder / "tokens.bin").write_bytes(b"\0" * 10)
    with pytest.raises(UserError, match=r"tokens\.bin has 10 bytes"):
        TokenStore(folder)


def test_a_newer_store_is_not_called_damaged(tmp_path):
    folder = cached(tmp_path, write_jsonl(tmp_path / "a.jsonl", ["One."]))
    (folder / "store.json").write_text('{"version": 3}')
    with pytest.raises(UserError, match=r"version 3: upgrade k3train to read it\.$"):
        TokenStore(folder)


def test_a_file_named_like_the_manifest_is_a_document(tmp_path):
    path = write_jsonl(tmp_path / "in" / "store.json", ["A shop."])
    assert texts(TokenStore(cached(tmp_path, path.parent))) == ["A shop."]
    with pytest.raises(UserError, match="not a token store"):
        build(plan(DataConfig(str(path))), path.parent, overwrite=True)


@pytest.mark.parametrize("uri", ["s3://key:hidden@b/x", "fsspec+ftp://me:hidden@host/x", "abfs://c/x?sv=1&sig=hidden"])
def test_a_secret_in_a_uri_is_refused_and_not_repeated(uri):
    with pytest.raises(UserError, match="would be saved") as refusal:
        DataConfig(uri)
    assert "hidden" not in str(refusal.value)


def test_the_data_package_imports_no_torch():
    check = "import sys, k3train.data; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
