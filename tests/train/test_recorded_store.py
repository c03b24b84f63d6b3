"""A run goes on with the store it began on, though a later release would filter its input otherwise."""

import hashlib
import shutil

import pytest

from k3train.data.config import DataConfig
from k3train.data.prepare import build, truncation
from k3train.errors import UserError
from k3train.train.checkpoint import open_checkpoint
from k3train.train.loop import pretrain
from tests.data.corpora import prose, write_jsonl
from tests.support import logged, tiny


def test_the_keys_of_the_first_release_stay_as_they_were(tmp_path):
    assert build.plan(DataConfig(), 1 << 24, revision=4).key == "313f64bbb0f32654"
    path = write_jsonl(tmp_path / "a.jsonl", ["One."])
    file = (
        f"File(path='{path}', name='a.jsonl', size=17, modified={path.stat().st_mtime_ns}, format='jsonl', source='a')"
    )
    filters = ["binary", "encoded", "log", "looping", "low_quality", "truncated"]
    settings = ["bytes", None, 1 << 22, "auto", "text", "id", "source", None, None, filters, None, 0.5, 0.5, True, 0.75]
    described = f"(1, 4, {settings}, [[{file}], None], [])"
    key = build.plan(DataConfig(str(path)), revision=4).key
    assert key == hashlib.sha256(described.encode()).hexdigest()[:16]


def test_a_run_keeps_its_store_while_input_and_settings_are_the_same(tmp_path):
    documents = [prose(2500, seed) + "It was cut o" for seed in range(8)]
    path, run = write_jsonl(tmp_path / "a.jsonl", documents), tmp_path / "run"

    def recipe(stop, *settings):
        given = [f"data.path={path}", f"data.cache={tmp_path}/cache", f"run.dir={run}", "model.layers=2"]
        return tiny(*given, f"run.stop_step={stop}", *settings)

    with pytest.MonkeyPatch.context() as earlier:
        plan = build.plan
        earlier.setattr(build, "plan", lambda config, size, revision=None: plan(config, size, build.REVISION - 1))
        earlier.setattr(truncation, "unfinished_bytes", lambda text: 0)
        pretrain(recipe(2, f"run.dir={tmp_path}/whole"))
        pretrain(recipe(1))
    store = open_checkpoint(run).manifest["store"]
    pretrain(recipe(2, "data.workers=1"))
    assert logged(run, "step", "loss") == logged(tmp_path / "whole", "step", "loss")
    assert [str(folder) for folder in (tmp_path / "cache").iterdir()] == [store]

    with pytest.raises(UserError, match="fingerprint"):
        pretrain(recipe(3, "data.held_out_tokens=100"))
    shutil.move(store, tmp_path / "moved")
    with pytest.raises(UserError, match="fingerprint"):
        pretrain(recipe(3))
    shutil.move(tmp_path / "moved", store)
    write_jsonl(path, documents[1:])
    with pytest.raises(UserError, match="fingerprint"):
        pretrain(recipe(3))
