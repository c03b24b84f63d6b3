"""Plants junk and edited copies in a good corpus, and counts what goes.

This set is for measuring only. The filters are tuned on tests/data/junk.py, which shares no maker with it.
"""

import base64
import random
import string
import struct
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
EACH, EACH_TRUNCATED = 50, 5000
rng = random.Random()
number, pick = rng.randrange, rng.choice


def lines(line: Callable[[int, list[str]], str]) -> Maker:
    def make(size: int, good: str) -> str:
        words = [word for word in good.split() if word.isascii() and word.isalpha()][:300] or ["alpha", "beta"]
        text = "".join(line(i, words) + "\n" for i in range(size // 10))
        return text[: text.index("\n", size) + 1]

    return make


def deflated(size: int, good: str) -> bytes:
    return b"".join(zlib.compress(good.encode()[i:]) for i in range(size // 1000 + 1))[:size]


def clock(i: int) -> str:
    return f"{7 + i // 3600 % 12:02}:{i // 60 % 60:02}:{i % 60:02}"


def passage(good: str, size: int) -> str:
    start = number(len(good) - size)
    return good[start : start + size].strip() or "again"


def certificate() -> str:
    return f"-----BEGIN CERTIFICATE-----\n{base64.encodebytes(rng.randbytes(930)).decode()}-----END CERTIFICATE-----\n"


def hex_row(offset: int, data: bytes) -> str:
    return f"{offset:08x}: {data.hex(' ', 2)}  " + "".join(chr(byte) if 32 <= byte < 127 else "." for byte in data)


LOG_LINES = [
    lambda i, words: (
        f"2023-11-02 {clock(3 * i)} status installed {pick(words).lower()}:amd64 {number(9)}.{number(40)}-1"
    ),
    lambda i, words: (
        f"{clock(i)}.{number(10**6):06} IP 192.0.2.{number(255)}.{number(65000)} > 198.51.100.7.443: "
        f"Flags [{pick('SPF')}.], length {number(1500)}"
    ),
    lambda i, words: f"2025-06-30T{clock(i)}Z [{pick(words)}] LOG:  duration: {900 * rng.random():.3f} ms",
    lambda i, words: f"64 bytes from 203.0.113.9: icmp_seq={i} ttl=57 time={10 + 9 * rng.random():.1f} ms",
    lambda i, words: f"iteration {10 * i}/90000 | samples: {5120 * i} | lm loss: {2 + rng.random():.6E} | skipped: 0",
]
LOOPS: list[Maker] = [
    lambda size, good: (lambda unit: unit * (size // len(unit) + 1))(passage(good, number(10, 60)) + " ") + "\n",
    lambda size, good: (passage(good, size // (rounds := number(12, 40))) + "\n") * rounds,
    lambda size, good: "".join(rng.choices([passage(good, 70) + "\n" for _ in range(3)], k=size // 70 + 1)),
    lines(lambda i, words: f"Chapter {i}: The content of this chapter is being loaded, please wait a moment."),
    lines(lambda i, words: "Thank you for watching! " * number(1, 5)),
]


def cut_off(size: int, good: str) -> str:
    return good[: number(3000, len(good))]


def cut_in_a_word(size: int, good: str) -> str:
    return next(text for text in iter(lambda: cut_off(size, good), "") if good[len(text) - 1 : len(text) + 1].isalpha())


MAKERS: dict[str, list[Maker]] = {
    "binary": [
        lambda size, good: deflated(size, good).decode("cp1251", "replace"),
        lambda size, good: bytes(int(128 + rng.gauss(0, 70)) % 256 for _ in range(size)).decode("latin-1"),
        lambda size, good: good[: size // 4].encode("utf-32-be").decode(errors="replace"),
        lambda size, good: b"".join(struct.pack("<IH6s", i, number(999), b"record") for i in range(size // 12)).decode(
            errors="ignore"
        ),
    ],
    "encoded": [
        lambda size, good: "".join(certificate() for _ in range(size // 1300 + 1)),
        lambda size, good: (
            f'<image href="data:font/woff2;base64,{base64.b64encode(deflated(size, good)).decode()}"/>\n'
        ),
        lines(lambda i, words: ".".join(base64.urlsafe_b64encode(rng.randbytes(n)).decode() for n in (27, 120, 33))),
        lines(lambda i, words: base64.b32encode(rng.randbytes(40)).decode()),
        lines(lambda i, words: "z" + base64.b85encode(rng.randbytes(52)).decode()),
        lines(lambda i, words: f":10{16 * i % 65536:04X}00{rng.randbytes(17).hex().upper()}"),
        lines(lambda i, words: hex_row(16 * i, rng.randbytes(16))),
        lines(lambda i, words: '"' + "".join(f"\\x{byte:02x}" for byte in rng.randbytes(18)) + '"'),
    ],
    "log": [lines(line) for line in LOG_LINES],
    "looping": LOOPS,
    "low_quality": [
        lines(lambda i, words: " ".join("".join(rng.choices("qwrtzxcvbnme", k=number(2, 14))) for _ in range(12))),
        lines(lambda i, words: " ".join("".join(rng.choices(string.ascii_uppercase, k=5)) for _ in range(12))),
        lines(lambda i, words: " | ".join(rng.choices(["watch", "stream", "movie", "download", "full", "free"], k=14))),
        lines(lambda i, words: "".join(rng.choices(string.punctuation + "  il1", k=80))),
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


def score(corpus: Path, folder: Path, seed: int) -> None:
    rng.seed(seed)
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

    dropped, cuts = removed({str(i): text.rstrip() for i, text in enumerate(originals)}, folder / "stripped", False)
    ends = [cut["bytes"] for cut in cuts if cut["reason"] == "truncated"]
    print(f"With no final line feed {len(dropped)} go, and {len(ends)} lose their ends, {sum(ends)} bytes in all.")

    texts, planted = {}, {}
    for kind, makers in MAKERS.items():
        for maker, make in enumerate(makers):
            for i in range(EACH_TRUNCATED if kind.startswith("truncated") else EACH):
                texts[f"whole/{kind}/{maker}/{i}"] = make(number(2000, 60_000), good())
                if not kind.startswith("truncated"):
                    host, junk, name = good(), make(number(4000, 12_000), good()), f"inside/{kind}/{maker}/{i}"
                    place = host.find("\n", number(len(host))) + 1
                    texts[name] = host[:place] + junk + host[place:]
                    planted[name] = (len(host[:place].encode()), len((host[:place] + junk).encode()))
    dropped, cuts = removed(texts, folder / "junk", False)
    trimmed = {cut["id"] for cut in cuts if cut["reason"] == "truncated"}
    hit, beside = Counter(), Counter()
    for cut in (cut for cut in cuts if cut["id"] in planted):
        start, stop = planted[cut["id"]]
        overlap = max(min(stop, cut["start"] + cut["bytes"]) - max(start, cut["start"]), 0)
        hit[cut["id"]] += overlap
        beside[cut["id"]] += cut["bytes"] - overlap
    print(f"{'kind':24}{'dropped or trimmed':>18}{'planted bytes cut':>19}{'good bytes cut, each':>22}")
    for kind in MAKERS:
        whole, inside = ([name for name in texts if name.startswith(f"{how}/{kind}/")] for how in ("whole", "inside"))
        caught = trimmed if kind.startswith("truncated") else dropped
        row = f"{kind:24}{f'{len(caught.intersection(whole))} of {len(whole)}':>18}"
        if inside:
            share = sum(hit[name] for name in inside) / sum(planted[name][1] - planted[name][0] for name in inside)
            row += f"{share:19.1%}{sum(beside[name] for name in inside) / len(inside):22.0f}"
        print(row)
    print(f"{len(dropped.intersection(planted))} of {len(planted)} good documents with junk inside go whole.")
