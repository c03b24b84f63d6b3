"""Preparation as a whole: the same bytes however it is run, stopped or resumed."""

import os
import random
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from k3train.data import TokenStore
from k3train.data.config import DataConfig
from k3train.data.prepare import build, parts, shard
from k3train.errors import UserError
from tests.data.corpora import prepared, prose, texts, write_jsonl
from tests.data.junk import JUNK, edited

SETTINGS = {"tokenizer": "bpe:400", "held_out_tokens": 2000}


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """Four files with copies across them, junk and a bad record."""
    folder, rng = tmp_path_factory.mktemp("build") / "in", random.Random(0)
    for i in range(4):
        copy = edited(prose(5000, 99), 0.01, rng)
        spliced = prose(9000, 50 + i) + JUNK["encoded"]["hex"](3000, rng, "")
        write_jsonl(folder / f"part-{i}.jsonl", [*(prose(900, 10 * i + j) for j in range(10)), copy, spliced, {}])
    return folder


@pytest.fixture(scope="module")
def expected(corpus):
    return contents(prepared(corpus, workers=1, **SETTINGS).folder)


def test_any_number_of_workers_gives_the_same_bytes(corpus, expected):
    assert contents(prepared(corpus, workers=2, **SETTINGS).folder) == expected


@pytest.mark.parametrize(("address", "variable"), [("local", ""), ("auto", "local")])
def test_preparation_never_starts_a_ray_cluster(corpus, monkeypatch, address, variable):
    monkeypatch.setitem(sys.modules, "ray", None)  # so that not even a failure of this test starts one
    monkeypatch.setenv("RAY_ADDRESS", variable)
    with pytest.raises(UserError, match="ray=local is not a running cluster"):
        prepared(corpus, ray=address)


@pytest.mark.skipif(not os.environ.get("K3TRAIN_TEST_RAY"), reason="starts Ray: set K3TRAIN_TEST_RAY=1 to allow it")
def test_a_ray_cluster_gives_the_same_bytes(tmp_path, corpus, expected, monkeypatch):
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")  # without one, Ray asks cloud metadata services
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_USAGE_STATS_REPORT_URL", "")  # or else Ray reports that statistics are off
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # keeps Ray on the loopback address
    cluster = pytest.importorskip("ray.cluster_utils").Cluster()
    try:
        cluster.add_node(num_cpus=1, include_dashboard=False, node_ip_address="127.0.0.1")
        cluster.add_node(num_cpus=1, node_ip_address="127.0.0.1")
        assert contents(prepared(corpus, ray=cluster.address, **SETTINGS).folder) == expected
        with pytest.raises(UserError, match="one number for each"):
            prepared(corpus, ray=cluster.address, scorer="builtins:len")
    finally:
        cluster.shutdown()


def test_the_size_of_parts_changes_no_token(corpus, monkeypatch):
    whole = prepared(corpus, held_out_tokens=2000)
    monkeypatch.setattr(parts, "SMALLEST_PART", 3000)
    assert prepared(corpus, held_out_tokens=2000).fingerprint == whole.fingerprint


@pytest.mark.parametrize(
    ("module", "name", "calls", "shards_left"),
    [(shard, "write_table", 2, 2), (build, "hold_out", 0, 0), (build, "account", 0, 0), (build.os, "fsync", 1, 0)],
)
def test_an_interrupted_preparation_resumes_to_the_same_bytes(
    tmp_path, corpus, expected, module, name, calls, shards_left
):
    original, allowed, written = getattr(module, name), iter(range(calls)), []

    def interrupted(*arguments):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        return original(*arguments)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(module, name, interrupted)
        prepared(corpus, tmp_path, **SETTINGS)
    with pytest.raises(UserError):
        TokenStore(tmp_path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "write_shard", lambda *task: written.append(shard.write_shard(*task)))
        assert contents(prepared(corpus, tmp_path, **SETTINGS).folder) == expected
    assert len(written) == shards_left


@pytest.mark.parametrize("name", ["tokens", "signatures", shard.RECEIPT])
def test_a_shard_that_a_power_cut_left_short_is_made_again(tmp_path, corpus, expected, name):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(build, "hold_out", lambda *arguments: 1 / 0)
        prepared(corpus, tmp_path, **SETTINGS)
    with pytest.raises(UserError, match="unfinished token store"):
        build.plan(DataConfig(str(tmp_path)))
    (file,) = tmp_path.glob(f".work-*/shard-1/{name}")
    os.truncate(file, file.stat().st_size // 4 * 2)
    assert contents(prepared(corpus, tmp_path, **SETTINGS).folder) == expected


def test_shards_of_input_that_has_since_changed_are_not_reused(tmp_path, monkeypatch):
    path = write_jsonl(tmp_path / "a.jsonl", ["Old."])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(build, "hold_out", lambda *arguments: 1 / 0)
        prepared(path, tmp_path / "out")
    assert texts(prepared(write_jsonl(path, ["Newer."]), tmp_path / "out")) == ["Newer."]


def test_nothing_is_overwritten_unasked(tmp_path):
    path = write_jsonl(tmp_path / "in" / "a.jsonl", ["Old."])
    old = prepared(path, tmp_path / "out")
    with pytest.raises(UserError, match="overwrite=true"):
        prepared(write_jsonl(path, ["Newer."]), tmp_path / "out")
    with pytest.raises(UserError, match="not a token store"):
        build.build(build.plan(DataConfig(path=str(path))), path.parent, overwrite=True)
    build.build(build.plan(DataConfig(path=str(path))), tmp_path / "out", overwrite=True)
    assert (texts(old), texts(TokenStore(tmp_path / "out"))) == (["Old."], ["Newer."])


def test_a_mistake_while_overwriting_leaves_the_old_store(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [prose(900, 0)])
    old = contents(prepared(path, tmp_path / "out", tokenizer="bpe:300").folder)
    with pytest.raises(UserError, match="text_column"):
        build.build(build.plan(DataConfig(str(path), text_column="body")), tmp_path / "out", overwrite=True)
    assert contents(tmp_path / "out") == old
    own = DataConfig(str(path), tokenizer=str(tmp_path / "out/tokenizer"))
    assert build.build(build.plan(own), tmp_path / "out", overwrite=True)


def test_a_rank_that_waited_for_a_failed_one_holds_a_real_lock(tmp_path, monkeypatch):
    job, folder = build.plan(DataConfig(str(write_jsonl(tmp_path / "a.jsonl", ["One."])))), tmp_path / "out"
    flock, run, waiting, second = build.fcntl.flock, build._run, threading.Event(), []

    def fail(*arguments):
        monkeypatch.setattr(build, "_run", run)
        monkeypatch.setattr(build.fcntl, "flock", lambda *lock: (waiting.set(), flock(*lock)))
        second.append(pool.submit(build.build, job, folder))
        waiting.wait()
        raise UserError("The hub is down.")

    monkeypatch.setattr(build, "_run", fail)
    with ThreadPoolExecutor(1) as pool, pytest.raises(UserError, match="hub"):
        build.build(job, folder)
    assert second[0].result()
    assert (folder / build.LOCK).exists()
    assert not build.build(job, folder)


def test_a_document_larger_than_a_part_needs_memory_for_little_more_than_its_text(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "SMALLEST_PART", 1 << 20)
    text = prose(1_100_000, 0) * 30
    (tmp_path / "huge.txt").write_text(text)
    tracemalloc.start()
    store = prepared(tmp_path / "huge.txt")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert texts(store) == [text]
    assert peak < 2.5 * len(text)


def test_the_command_prepares_and_words_its_errors(tmp_path, corpus):
    def run(*arguments, rank=0):
        script = Path(__file__).parents[2] / "launch/prepare.py"
        environment = os.environ | {"RANK": str(rank)}
        return subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True, env=environment)

    assert run(f"input={corpus}", f"output={tmp_path}/out", rank=1).stdout == ""
    assert "Kept 45 of 52 documents" in run(f"input={corpus}", f"output={tmp_path}/out").stdout
    refused = run(f"input={corpus}", f"output={tmp_path}/refused", "text_column=body")
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
    assert not (tmp_path / "refused").exists()
