"""Plants junk and edited copies in a good corpus, and counts what goes.

This set is for measuring only. The filters are tuned on tests/data/junk.py, which shares no maker with it.
"""

import base64
import random
import string
import struct
import textwrap
import uuid
import zlib
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from k3train.data.config import DataConfig
from k3train.data.prepare.build import build, plan

Maker = Callable[[int, str], str]
"""Takes a size and some good text."""
EACH = 20
rng = random.Random(1)
number, pick = rng.randrange, rng.choice


def lines(line: Callable[[int, list[str]], str]) -> Maker:
    def make(size: int, good: str) -> str:
        words = [word for word in good.split() if word.isascii() and word.isalpha()][:300] or ["alpha", "beta"]
        text = "".join(line(i, words) + "\n" for i in range(size // 10))
        return text[: text.index("\n", size) + 1]

    return make


def deflated(size: int, good: str) -> bytes:
    return b"".join(zlib.compress(good.encode()[i:]) for i in range(size // 1000 + 1))[:size]


LOG_LINES = [
    lambda i, words: (
        f"Jun {i // 900 + 1:2} 04:{i // 60 % 60:02}:{i % 60:02} gate sshd[{number(30000)}]: "
        f"Failed password for {pick(words)}"
    ),
    lambda i, words: (
        f"[{i * 0.37:12.6f}] usb {number(4)}-{number(9)}: new {pick(words)} device number {number(99)} using xhci_hcd"
    ),
    lambda i, words: (
        f"level={pick(['info', 'error'])} ts=2025-01-09T11:{i // 60 % 60:02}:{i % 60:02}Z "
        f"trace={uuid.UUID(int=rng.getrandbits(128))} msg={pick(words)}"
    ),
    lambda i, words: (
        f"Epoch {i // 50}: {2 * (i % 50)}%|{'#' * (i % 50 // 5):10}| {i % 50}/50 [loss={rng.random():.3f}]"
    ),
    lambda i, words: (
        f"I0412 09:15:{i % 60:02}.{number(10**6):06} {number(9999)} {pick(words)}.cc:{number(900)}] "
        + " ".join(rng.choices(words, k=4))
    ),
]
LOOPS: list[Maker] = [
    lambda size, good: (" ".join(good.split()[40:47])[:80] + ", ") * (size // 40) + "\n",
    lambda size, good: (good[300 : 300 + size // 16] + "\n\n") * 16,
    lambda size, good: "".join(f"{good[500:560]} {pick(['Yes', 'No', 'Well'])}!\n" for _ in range(size // 65)),
    lines(lambda i, words: f"{i + 1}. I am sorry, but I cannot go on with this answer because it is too long."),
    lines(lambda i, words: ["Accept all cookies", "Manage my choices", "Skip to the main content", "Share"][i % 4]),
]


def cut_off(size: int, good: str) -> str:
    return good[: number(3000, len(good))]


def cut_in_a_word(size: int, good: str) -> str:
    return next(text for text in iter(lambda: cut_off(size, good), "") if good[len(text) - 1 : len(text) + 1].isalpha())


MAKERS: dict[str, list[Maker]] = {
    "binary": [
        lambda size, good: deflated(size, good).decode("cp1252", "replace"),
        lambda size, good: struct.pack(f"{size // 4}f", *(rng.gauss() for _ in range(size // 4))).decode("latin-1"),
        lambda size, good: rng.randbytes(2 * size).decode(errors="ignore"),
        lambda size, good: "".join(
            pick(["\0" * 12, "\x7fELF\2\1", ".text\0", chr(number(256))]) for _ in range(size // 6)
        ),
    ],
    "encoded": [
        lambda size, good: f'<img src="data:image/png;base64,{base64.b64encode(deflated(size, good)).decode()}">\n',
        lambda size, good: "\n".join(textwrap.wrap(base64.urlsafe_b64encode(rng.randbytes(size)).decode(), 64)) + "\n",
        lambda size, good: base64.b32encode(rng.randbytes(size)).decode() + "\n",
        lines(lambda i, words: rng.randbytes(32).hex(" ", 2).upper()),
        lines(lambda i, words: "".join(f"\\x{byte:02x}" for byte in rng.randbytes(20))),
    ],
    "log": [lines(line) for line in LOG_LINES],
    "looping": LOOPS,
    "low_quality": [
        lines(lambda i, words: " ".join("".join(rng.choices("asdfghjkl", k=number(3, 12))) for _ in range(9))),
        lines(lambda i, words: "".join(rng.choices(string.ascii_letters + " " * 9, k=90))),
        lines(
            lambda i, words: ", ".join(
                rng.choices(["hotel", "flights", "cheap hotel", "rome", "booking", "deals"], k=10)
            )
        ),
        lines(lambda i, words: " ".join("".join(rng.choices("~^*#@%&|/<>_", k=number(1, 6))) for _ in range(18))),
    ],
    "truncated inside a word": [cut_in_a_word],
    "truncated anywhere": [cut_off],
}


def edited(text: str) -> str:
    """Changes, drops or adds one word in a hundred. Where there are no spaces, two characters count as a word."""
    spaced = text.count(" ") > len(text) / 20
    words = text.split(" ") if spaced else [text[i : i + 2] for i in range(0, len(text), 2)]
    for place in rng.sample(range(len(words) - 1), len(words) // 100):
        words[place] = pick([f"edit{number(1000)}", "", words[place] + " indeed"])
    return (" " if spaced else "").join(words)


def removed(texts: dict[str, str], folder: Path, deduplicate: bool) -> tuple[set[str], list[dict]]:
    folder.mkdir()
    pq.write_table(pa.table({"id": list(texts), "text": list(texts.values())}), folder / "all.parquet")
    build(plan(DataConfig(str(folder / "all.parquet"), max_removed=1, deduplicate=deduplicate)), folder / "store")
    dropped, cuts = (pq.read_table(folder / f"store/{name}.parquet").to_pylist() for name in ("dropped", "cuts"))
    return {row["id"] for row in dropped}, cuts


def score(corpus: Path, folder: Path) -> None:
    originals = pq.read_table(corpus)["text"].to_pylist()
    long = [text for text in originals if len(text) > 40_000]

    def good() -> str:
        text = pick(long)
        start = text.find("\n", number(len(text) - 39_000)) + 1
        return text[start : text.rfind("\n", 0, start + 38_000) + 1]

    copies = {f"good {i}": text for i, text in enumerate(originals)}
    copies |= {f"copy {i}": edited(text) for i, text in enumerate(originals)}
    gone = Counter(name.split()[0] for name in removed(copies, folder / "copies", True)[0])
    print(f"Of {len(originals)} originals {gone['good']} go, and of their edited copies {gone['copy']}.")

    texts, planted = {}, {}
    for kind, makers in MAKERS.items():
        for maker, make in enumerate(makers):
            for i in range(EACH * 5 // len(makers) if kind.startswith("truncated") else EACH):
                texts[f"whole/{kind}/{maker}/{i}"] = make(number(2000, 60_000), good())
                if not kind.startswith("truncated"):
                    host, junk, name = good(), make(number(4000, 12_000), good()), f"inside/{kind}/{maker}/{i}"
                    place = host.find("\n", number(len(host))) + 1
                    texts[name] = host[:place] + junk + host[place:]
                    planted[name] = (len(host[:place].encode()), len((host[:place] + junk).encode()))
    dropped, cuts = removed(texts, folder / "junk", False)
    hit, beside = Counter(), Counter()
    for cut in (cut for cut in cuts if cut["id"] in planted):
        start, stop = planted[cut["id"]]
        overlap = max(min(stop, cut["start"] + cut["bytes"]) - max(start, cut["start"]), 0)
        hit[cut["id"]] += overlap
        beside[cut["id"]] += cut["bytes"] - overlap
    print(f"{'kind':24}{'documents dropped':>18}{'planted bytes cut':>19}{'good bytes cut, each':>22}")
    for kind in MAKERS:
        whole, inside = ([name for name in texts if name.startswith(f"{how}/{kind}/")] for how in ("whole", "inside"))
        row = f"{kind:24}{f'{len(dropped.intersection(whole))} of {len(whole)}':>18}"
        if inside:
            share = sum(hit[name] for name in inside) / sum(planted[name][1] - planted[name][0] for name in inside)
            row += f"{share:19.1%}{sum(beside[name] for name in inside) / len(inside):22.0f}"
        print(row)
    print(f"{len(dropped.intersection(planted))} of {len(planted)} good documents with junk inside go whole.")
