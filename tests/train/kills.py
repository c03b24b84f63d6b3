"""Kills a four-rank run at random moments, and checks that it ends as the uninterrupted run does, bit for bit.

python -m tests.train.kills 100
"""

import random
import sys
import tempfile
import time
from pathlib import Path

from k3train.train.checkpoint import open_checkpoint, saved_steps
from k3train.train.loop import pretrain
from tests.ranks import launched, on_ranks
from tests.support import logged, tiny, write_corpus


def survive_kills(kills, folder, seed=0):
    """Returns how many of the kills came in the middle of a save, and the step that the run had reached by the last."""
    corpus, generator, mid_save = write_corpus(folder / "words.jsonl"), random.Random(seed), 0
    stages = ",".join(
        f"{{length:{n},batch:128,tokens:{128 * (share * kills + 10)}}}" for n, share in ((16, 1), (32, 4))
    )
    settings = [f"data.path={corpus}", f"curriculum.stages=[{stages}]", "model.layers=2", "checkpoint.every=1"]
    settings += ["parallel.ep=2", "parallel.cp=[1,2]", "parallel.shard=0", "eval.tokens=128"]
    whole, killed = (tiny(*settings, f"run.dir={folder / name}") for name in ("whole", "killed"))
    patience = 300 + 30 * kills  # the run grows with them
    on_ranks(4, pretrain, whole, timeout=patience)
    partial, config = folder / "killed/checkpoints/partial", folder / "killed/config.yaml"
    for _ in range(kills):
        config.unlink(missing_ok=True)
        with launched(4, pretrain, killed) as (ranks, _):
            wait_for(config.exists, ranks)  # it has resumed
            start, steps = max(saved_steps(config.parent), default=0), generator.randrange(4)
            wait_for(lambda goal=start + steps: max(saved_steps(config.parent), default=0) >= goal, ranks)
            stale = modified(partial)
            if generator.random() < 0.5:
                wait_for(lambda stale=stale: modified(partial) not in (False, stale), ranks)
                time.sleep(generator.uniform(0, 0.02))
            else:
                time.sleep(generator.uniform(0, 0.3))
            generator.shuffle(ranks)
        mid_save += modified(partial) not in (False, stale)
    resumed = max(saved_steps(folder / "killed"), default=0)
    on_ranks(4, pretrain, killed, timeout=patience)
    results = ("step", "loss", "grad_norm", "val_loss")
    assert logged(folder / "killed", *results) == logged(folder / "whole", *results)
    assert len({str(open_checkpoint(folder / name).manifest["files"]) for name in ("whole", "killed")}) == 1
    return mid_save, resumed


def modified(path):
    try:
        return path.stat().st_mtime_ns
    except FileNotFoundError:
        return False


def wait_for(condition, ranks):
    while not condition():
        assert all(rank.is_alive() for rank in ranks), "the run ended before it was killed"
        time.sleep(0.001)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        mid_save, resumed = survive_kills(int(sys.argv[1]), Path(folder))
    print(f"Bit-identical after {sys.argv[1]} kills over {resumed} steps, {mid_save} of them in the middle of a save.")
