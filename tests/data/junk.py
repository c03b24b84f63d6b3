"""Junk of each kind that the filters name. Each maker takes a size in bytes, a generator and some good text."""

import base64
import json
import string


def _lines(size, make):
    lines, total = [], 0
    while total < size:
        lines.append(make(len(lines)) + "\n")
        total += len(lines[-1])
    return "".join(lines)


def _clock(i):
    return f"{i // 3600 % 24:02}:{i // 60 % 60:02}:{i % 60:02}"


def _word(rng, text):
    start = rng.randrange(len(text) - 60)
    return [*text[start : start + 60].split(), "item", "item"][1][:12]


def _scrambled(alphabet):
    def make(size, rng, text):
        return _lines(size, lambda i: " ".join("".join(rng.choices(alphabet, k=rng.randint(2, 10))) for _ in range(11)))

    return make


def _repeated(period):
    def make(size, rng, text):
        start = rng.randrange(len(text) - period)
        unit = text[start : start + min(period, size // 24)].strip() + "\n"
        return unit * (size // len(unit))

    return make


def _keywords(size, rng, text):
    words = "buy cheap best free online casino pills now top deal sale hot win the new loan".split()  # noqa: SIM905
    return _lines(size, lambda i: " ".join(rng.choices(words, k=14)))


def _hex_dump(size, rng, text):
    return _lines(size, lambda i: f"{16 * i:08x}  {rng.randbytes(16).hex(' ')}")


def _service_log(size, rng, text):
    def line(i):
        level = rng.choice(["INFO", "WARN", "DEBUG"])
        return f"2024-03-05 {_clock(i)},{rng.randrange(1000):03} {level} worker.pool: finished {_word(rng, text)} job"

    return _lines(size, line)


def _access_log(size, rng, text):
    def line(i):
        request = f'"GET /{_word(rng, text)} HTTP/1.1" 200 {rng.randrange(9999)} "Mozilla/5.0 (X11; Linux)"'
        return f"10.0.{rng.randrange(256)}.{rng.randrange(256)} - - [05/Mar/2024:{_clock(i)} +0000] {request}"

    return _lines(size, line)


def _json_log(size, rng, text):
    def line(i):
        message = rng.choice(["request served", "cache miss", "retrying upstream connection"])
        return json.dumps({"time": 1700000000 + i, "level": "info", "message": message, "ms": rng.randrange(500)})

    return _lines(size, line)


def _training_log(size, rng, text):
    return _lines(size, lambda i: f"step {i} | loss {rng.random():.4f} | lr {rng.random():.2e}")


def _build_log(size, rng, text):
    def line(i):
        return f"[{i}/9000] Building CXX object src/CMakeFiles/core.dir/{_word(rng, text)}_{rng.randrange(99)}.cpp.o"

    return _lines(size, line)


JUNK = {
    "binary": {
        "latin-1": lambda size, rng, text: rng.randbytes(size).decode("latin-1"),
        "replaced": lambda size, rng, text: rng.randbytes(size).decode(errors="replace"),
        "utf-16": lambda size, rng, text: text[: size // 2].encode("utf-16-le").decode("latin-1"),
    },
    "encoded": {
        "base64": lambda size, rng, text: base64.b64encode(rng.randbytes(size)).decode() + "\n",
        "wrapped base64": lambda size, rng, text: base64.encodebytes(text.encode()[:size]).decode(),
        "base85": lambda size, rng, text: base64.b85encode(rng.randbytes(size)).decode() + "\n",
        "hex": lambda size, rng, text: rng.randbytes(size // 2).hex() + "\n",
        "percent": lambda size, rng, text: "%" + rng.randbytes(size // 3).hex("%").upper() + "\n",
        "hex dump": _hex_dump,
    },
    "log": {
        "service": _service_log,
        "access": _access_log,
        "json": _json_log,
        "training": _training_log,
        "build": _build_log,
    },
    "looping": {
        "character": lambda size, rng, text: rng.choice("a-=0") * size + "\n",
        "counter": lambda size, rng, text: _lines(
            size, lambda i: f"Page {i} of the list. Click here to see more results."
        ),
        "phrase": _repeated(20),
        "sentence": _repeated(100),
        "paragraph": _repeated(1500),
    },
    "low_quality": {
        "letters": _scrambled(string.ascii_lowercase),
        "symbols": _scrambled(string.punctuation),
        "keywords": _keywords,
    },
}


def edited(text, share, rng):
    """A copy with a share of its words replaced. In text without spaces, a character counts as a word."""
    spaced = text.count(" ") > len(text) / 20
    words = text.split(" ") if spaced else list(text)
    for place in rng.sample(range(len(words) - 1), round(share * len(words))):
        words[place] = rng.choice(words)
    return (" " if spaced else "").join(words)
