import random
import re
from functools import cache

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from k3train.data.arrays import Marks
from k3train.data.config import DataConfig
from k3train.data.prepare.filters import filter_batch
from k3train.errors import UserError
from tests.data.corpora import dropped, ideographs, prepared, prose, report, source_code, texts, write_jsonl
from tests.data.junk import JUNK

KINDS = [(reason, name) for reason, makers in JUNK.items() for name in makers]
CYRILLIC = {ord("a") + i: 0x430 + i for i in range(26)}


@cache
def good(kind, size=30_000):
    if kind == "code":  # whole up to a function: a cut inside a docstring would be a truncated file
        code = source_code("argparse", "difflib", "threading")
        end = re.compile(r"\n(?=\n *def )|\Z" if size > 100 else r"\n").search(code, size)
        return code[: end.end()]
    return (
        ideographs(size, 0)
        if kind == "ideographs"
        else prose(size, 0).translate(CYRILLIC if kind == "cyrillic" else {})
    )


def filtered(*documents, **settings):
    return filter_batch(pa.array([text.encode() for text in documents], pa.large_binary()), DataConfig(**settings))


@given(st.lists(st.booleans(), max_size=300))
def test_marks_count_like_a_running_sum(mask):
    assert Marks(np.array(mask, bool)).before(np.arange(len(mask) + 1)).tolist() == np.cumsum([0, *mask]).tolist()


@pytest.mark.parametrize("size", [100, 3000, 1_500_000])
@pytest.mark.parametrize("kind", ["prose", "code", "ideographs", "cyrillic"])
def test_good_text_passes_unchanged_at_any_length(kind, size):
    result = filtered(good(kind, size))
    assert (result.reasons, result.texts.to_pylist()) == ([None], [good(kind, size).encode()])


@pytest.mark.parametrize(("reason", "name"), KINDS)
def test_junk_is_dropped_with_its_reason_unless_its_filter_is_off(reason, name):
    junk = JUNK[reason][name](20_000, random.Random(0), good("prose"))
    assert filtered(good("code"), junk, good("prose")).reasons == [None, reason, None]
    assert filtered(junk, filters=[]).reasons == [None]


@pytest.mark.parametrize(("reason", "name"), KINDS)
@pytest.mark.parametrize("kind", ["code", "ideographs"])
def test_junk_is_cut_out_of_a_good_document(reason, name, kind):
    before, after = good(kind).encode(), prose(20_000, 1).encode()
    junk = JUNK[reason][name](12_000, random.Random(0), good("prose")).encode()
    text = before + junk + after
    result = filtered("A neighbour.", text.decode())
    (cut,) = result.cuts
    assert (cut.document, cut.reason, result.reasons) == (1, reason, [None, None])
    assert result.texts.to_pylist() == [b"A neighbour.", text[: cut.start] + text[cut.stop :]]
    first_rounds = 600 if reason == "looping" else 0
    assert -100 < cut.start - len(before) < 100 + first_rounds
    assert abs(cut.stop - len(before + junk)) < 100


@given(
    st.lists(
        st.lists(st.sampled_from(["", " ", "é", "\0", "ab", "\n", "天", "7:"]), max_size=4), min_size=1, max_size=4
    ),
    st.integers(1, 1500),
)
def test_any_text_comes_through_whole_or_less_its_cuts(pieces, times):
    documents = [
        good("ideographs", 9000) * (i % 2) + "".join(piece * times for piece in some) for i, some in enumerate(pieces)
    ]
    result = filtered(*documents)
    for i, text in enumerate(documents):
        expected = bytearray(text.encode())
        for cut in reversed([cut for cut in result.cuts if cut.document == i]):
            del expected[cut.start : cut.stop]
        assert result.texts[i].as_py().decode() == expected.decode()
        assert filtered(text).reasons == [result.reasons[i]]


@pytest.mark.parametrize(
    ("finished", "unfinished"),
    [
        ("It was late. ", "She opened the door and looked at the interrup"),
        ("It was late. ", "She opened the door, and then she\nlooked at the garden,"),
        ("天色已晚。", "他打开门看着花"),
        ("def f():\n", "    total = add(first, second"),
        ("It was late. ", "And so the long day [output truncated]\n"),
        ("", "A broken character \ufffd"),
        ("def f(items):\n", "    for item in items:\n"),
        ("def f(items):\n    print(items)\n", "    total = sum(items)\n"),
        ("try:\n", "    import numpy\n"),
        ("def f():\n", '    """Adds two numbers.\n'),
        ("def f(self):\n    self.open()\n", "    return self."),
        ("\nprint(\n", "    max(1, 2)"),
        ("names = [\n", "    'first',\n"),
        ("Il pense aux uns, aux autres, aux siens, aux morts. ", "Elle ouvrit la porte et parla longtemps aux\n"),
        ("She closed the door.\n", "He answered her in these words:\n"),
        ("She closed the door.", " "),
        ("def f(items):\n    for item in items:\n        previous = item\n", ""),
        ("def f():\n    global total\n    total = 0\n", ""),
        ("try:\n    import numpy\nexcept ImportError:\n    numpy = None\n", ""),
        ('def f():\n    """Does nothing.\n\n    """\n', ""),
        ("# vim: set tabstop=4:\n", ""),
        ("She closed the door.", ""),
        ("She closed the door.\nJane Doe", ""),
        ("def f(total):\n    return total", ""),
        ("See https://example.org/page", ""),
        ("};\n\n#endif // LIST_H", ""),
        ("UPDATE notes SET seen = 1;", ""),
        ("".join(f"- Fix bug number {i}\n" for i in range(12)) + "- Initial release", ""),
    ],
)
def test_a_cut_off_file_loses_its_unfinished_end_and_no_more(finished, unfinished):
    result = filtered(good("prose") + finished + unfinished)
    assert (result.reasons, result.texts.to_pylist()) == ([None], [(good("prose") + finished).encode()])
    assert [cut.reason for cut in result.cuts] == ["truncated"] * bool(unfinished)


@pytest.mark.parametrize(
    "text",
    [
        "Ten ways to boil an egg",
        "Results\n" + "".join(f"Round {i}: {7 * i % 10}-{3 * i % 10}, {1900 + 37 * i % 99}\n" for i in range(30)),
        "".join(f"{word.title()}land\n" for word in good("prose").replace(".", "").replace(",", "").split()[:110]),
        "so we went on and " + good("prose")[:3000].replace(".", "").replace(",", " and").replace("\n", " "),
        "".join(f"#define FLAG_{i} {7919 * i % 100_000} /* since 2.{i % 40} */\n" for i in range(900)),
        "".join(good("cyrillic", 12_000) + prose(20_000, seed) for seed in range(4)),
    ],
    ids=["title", "scores", "names", "transcript", "constants", "a licence in each file"],
)
def test_lists_tables_and_repetitive_code_pass_unchanged(text):
    result = filtered(text)
    assert (result.reasons, result.cuts) == ([None], [])


def test_a_page_keeps_its_text_however_large_its_images():
    image = JUNK["encoded"]["base64"](200_000, random.Random(0), "")
    result = filtered(prose(12_000, 0) + image)
    assert (result.reasons, result.texts.to_pylist()) == ([None], [prose(12_000, 0).encode()])


@pytest.mark.parametrize(("size", "rounds", "seed"), [(1500, 8, 2), (1100, 12, 5), (300, 42, 7)])
def test_a_loop_is_cut_from_its_second_round_wherever_it_starts(size, rounds, seed):
    unit, after = prose(size, seed), prose(9000, 3)
    for before in (good("code", length) for length in range(20_000, 60_000, 700)):
        assert filtered(before + unit * rounds + after).texts.to_pylist() == [(before + unit + after).encode()]


def test_junk_is_cut_to_its_end_though_two_segments_pass_for_clean():
    junk, after = JUNK["low_quality"]["keywords"](12_000, random.Random(0), ""), prose(20_000, 1)
    for before in (good("code", length).encode() for length in range(20_000, 60_000, 700)):
        (cut,) = filtered(before.decode() + junk + after).cuts
        assert cut.stop == len(before) + len(junk)


def test_losing_most_of_a_source_stops_with_its_name(tmp_path):
    log = JUNK["log"]["service"](5000, random.Random(0), good("prose"))
    path = write_jsonl(tmp_path / "a.jsonl", [good("prose"), {"text": log, "source": "servers"}])
    with pytest.raises(UserError, match=r"100% of source 'servers'.*'log'.*filters=\[binary,encoded,looping"):
        prepared(path)
    assert texts(prepared(path, max_removed=1)) == [good("prose")]


def shortness(documents):
    return [1 / len(text) for text in documents]


def test_a_users_scorer_drops_documents(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["One.", "Two.", "Three.", "Six."])
    store = prepared(path, scorer=f"{__name__}:shortness", min_score=0.2)
    assert (texts(store), dropped(store)[0]["reason"]) == (["One.", "Two.", "Six."], "scorer")
    with pytest.raises(UserError, match="Cannot load scorer"):
        prepared(path, scorer=f"{__name__}:missing")
    with pytest.raises(UserError, match="not a function"):
        prepared(path, scorer="json")
    with pytest.raises(UserError, match="one number for each"):
        prepared(path, scorer="builtins:len")


def test_every_token_is_accounted_for_and_the_page_shows_why(tmp_path):
    blob = JUNK["encoded"]["base64"](6000, random.Random(0), "")
    documents = [
        good("prose") + blob + source_code("difflib"),
        good("ideographs"),
        good("ideographs"),
        "<script>\0" * 50,
    ]
    store = prepared(write_jsonl(tmp_path / "a.jsonl", documents), held_out_tokens=1000)
    totals, (cut,) = report(store), dropped(store, "cuts")
    assert totals["tokens_in"] == totals["bytes_in"] == len("".join(documents).encode())
    assert totals["tokens_kept"] == len("".join(texts(store) + texts(store, "held_out")).encode())
    assert totals["tokens_in"] - totals["tokens_kept"] == cut["tokens"] + sum(row["tokens"] for row in dropped(store))
    assert (cut["id"], cut["start"], cut["excerpt"]) == ("a.jsonl:1", len(good("prose")), blob[:200])
    page = (store.folder / "report.html").read_text()
    assert all(word in page for word in ("duplicate", "binary", "encoded", "&lt;script&gt;"))
    assert "<script>" not in page
