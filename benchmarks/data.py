"""Times data preparation beside datatrove, times the loader, and scores the filters on planted junk. No GPU.

python -m benchmarks.data prepare CORPUS.parquet [--datatrove PYTHON]    PYTHON is that of its own environment
python -m benchmarks.data junk CORPUS.parquet [--seed N]
python -m benchmarks.data loader

The corpus is good text in a `text` column, with a `source` column. Speeds are per CPU second of a whole process,
its start included.
"""

import argparse
import json
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.data_junk import score
from k3train.data import Curriculum, Loader, TokenStore, prepare_store
from k3train.data.config import DataConfig, Stage
from k3train.data.prepare import tokenizer_files

ROOT = Path(__file__).parents[1]
LENGTHS = (1 << 13, 1 << 16, 1 << 18, 1 << 20)


def write_larger_inputs(corpus: Path, folder: Path) -> None:
    """Ten copies with each line's words shuffled, so that they are no duplicates; then cut short, and joined."""
    rng, texts = random.Random(0), pq.read_table(corpus)["text"].to_pylist()

    def shuffled(line: str) -> str:
        words = line.split(" ")
        rng.shuffle(words)
        return " ".join(words)

    copies = texts + ["\n".join(map(shuffled, text.split("\n"))) for _ in range(9) for text in texts]
    pq.write_table(pa.table({"text": copies}), folder / "ten times.parquet", row_group_size=30, compression="zstd")
    size = sum(map(len, copies)) // 1_000_000
    with (folder / "a million short.jsonl").open("w", encoding="utf-8") as file:
        for text in copies:
            pieces = (text[start : start + size] for start in range(0, len(text), size))
            file.writelines(json.dumps({"text": piece}, ensure_ascii=False) + "\n" for piece in pieces)
    huge = "".join(copies[: len(copies) // 2]).encode()[:100_000_000].decode(errors="ignore") + ".\n"
    (folder / "one of 100 MB.jsonl").write_text(json.dumps({"text": huge}, ensure_ascii=False), encoding="utf-8")
    (folder / "one of 100 MB.txt").write_text(huge, encoding="utf-8")
    pq.write_table(pa.table({"text": [huge]}), folder / "one of 100 MB.parquet", compression="zstd")


def cost(*command: object) -> tuple[float, float]:
    """CPU seconds and peak GB of a command."""
    single = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"), "1")
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, env=os.environ | single)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e6


def time_preparation(corpus: Path, datatrove: str | None, folder: Path) -> None:
    inputs, gpt2 = folder / "inputs", folder / "gpt2"
    inputs.mkdir()
    gpt2.mkdir()
    tokenizer_files.fetch("openai-community/gpt2", gpt2)
    writer = multiprocessing.Process(target=write_larger_inputs, args=(corpus, inputs))  # its memory is not ours
    writer.start()
    writer.join()
    print(f"{'input':26}{'MB':>6}{'documents':>11}{'kept':>11}{'MB/s':>8}{'peak GB':>9}")
    for path in [*sorted(inputs.iterdir()), corpus]:
        settings = [f"input={path}", f"output={folder}/store", f"tokenizer={gpt2}", "workers=1", "overwrite=true"]
        seconds, peak = cost(sys.executable, ROOT / "launch/prepare.py", *settings)
        report = json.loads((folder / "store/report.json").read_text())
        size, counts = report["bytes_in"] / 1e6, f"{report['documents_in']:11,}{report['documents_kept']:11,}"
        print(f"{path.name:26}{size:6.0f}{counts}{size / seconds:8.1f}{peak:9.2f}", flush=True)
    if datatrove:
        peer = ROOT / "benchmarks/data_peer.py"
        theirs, peak = cost(datatrove, "-P", peer, corpus, gpt2 / tokenizer_files.JSON_FILE, folder / "peer")
        print(f"{'datatrove, same corpus':26}{size:6.0f}{'':22}{size / theirs:8.2f}{peak:9.2f}")
        print(f"k3train is {theirs / seconds:.0f} times as fast")


def write_ten_million(path: Path) -> None:
    """Random byte tokens in documents of log-normal lengths, from a few tokens to over a million."""
    rng = np.random.default_rng(0)
    sizes = rng.lognormal(4, 1.2, 10_000_000).astype(np.int64) + 8
    sizes[::5000] = rng.lognormal(10.5, 1.4, 2000)
    with path.open("wb") as file:
        for some in np.array_split(sizes, 100):
            tokens = rng.integers(256, size=some.sum(), dtype=np.uint16)
            tokens[np.cumsum(some) - 1] = 256
            tokens.tofile(file)


def time_loader(folder: Path) -> None:
    write_ten_million(folder / "tokens.npy")
    path = prepare_store(DataConfig(str(folder / "tokens.npy"), cache=str(folder), deduplicate=False), 0)
    batch = 1 << 22
    stages = [
        Stage(length, steps * batch, batch)
        for length, steps in zip(LENGTHS, (900_000, 70_000, 20_000, 11_000), strict=True)
    ]
    start = time.process_time()
    loader = Loader(TokenStore(path), Curriculum(stages), seed=0)
    loader.batch(1_000_000, range(stages[-1].rows))
    seconds = time.process_time() - start
    print(f"{len(loader.store.index):,} documents: step 1,000,000, at length 1M, after {seconds:.1f} s")
    for synthetic in (0, 1):
        for length in (LENGTHS[0], LENGTHS[-1]):
            stage = Stage(length, 1 << 40, batch, synthetic=synthetic)
            loader, steps = Loader(loader.store, Curriculum([stage]), seed=0), 16 if synthetic else 256
            start = time.process_time()
            real = sum(loader.batch(step + 1, range(stage.rows)).real.sum() for step in range(steps))
            speed, kind = real / (time.process_time() - start) / 1e6, "synthetic" if synthetic else "packed"
            print(f"{kind} rows of {length:,}: {speed:.0f}M tokens/s, {1 - real / (steps * batch):.2%} padding")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=["prepare", "junk", "loader"])
    parser.add_argument("corpus", type=Path, nargs="?")
    parser.add_argument("--datatrove", metavar="PYTHON")
    parser.add_argument("--seed", type=int, default=4, help="of the planted junk")
    arguments = parser.parse_args()
    if arguments.case != "loader" and not arguments.corpus:
        parser.error(f"{arguments.case} needs a corpus")
    with tempfile.TemporaryDirectory() as name:
        if arguments.case == "prepare":
            time_preparation(arguments.corpus.absolute(), arguments.datatrove, Path(name))
        elif arguments.case == "junk":
            score(arguments.corpus, Path(name), arguments.seed)
        else:
            time_loader(Path(name))


if __name__ == "__main__":
    main()
