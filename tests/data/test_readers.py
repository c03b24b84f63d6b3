import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from k3train.data.prepare import parts, readers
from k3train.data.prepare.inputs import find_input
from k3train.errors import UserError
from tests.data.corpora import dropped, prepared, prose, report, texts, write_jsonl

TEXTS = ["Première ligne.\nSeconde ligne.\n", "Zweiter Text — über Größe.\n", prose(3000, 0)]
TABLE = pa.table({"id": [7, 8, 9], "text": TEXTS})
LINES = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


def write_arrow(path, opener):
    with opener(str(path), TABLE.schema) as writer:
        writer.write(TABLE)


WRITERS = {
    "a.parquet": lambda path: pq.write_table(TABLE, path, row_group_size=2),
    "dictionary.parquet": lambda path: pq.write_table(pa.table({"text": pa.array(TEXTS).dictionary_encode()}), path),
    "file.arrow": lambda path: write_arrow(path, pa.ipc.new_file),
    "stream.arrow": lambda path: write_arrow(path, pa.ipc.new_stream),
    "a.jsonl": lambda path: path.write_bytes(LINES.encode()),
    "a.json.gz": lambda path: path.write_bytes(gzip.compress(LINES.encode())),
    "a.jsonl.zst": lambda path: path.write_bytes(pa.compress(LINES.encode(), "zstd", asbytes=True)),
    "windows.JSONL": lambda path: path.write_bytes(LINES.replace("\n", "\r\n").encode("utf-8-sig")),
    "powershell.jsonl": lambda path: path.write_bytes(LINES.replace("\n", "\r\n").encode("utf-16")),
    "returns.jsonl": lambda path: path.write_bytes(LINES.replace("\n", "\r").encode()),
    "loose.jsonl": lambda path: path.write_bytes(("\n" + LINES.replace("\n", " \n\n")).rstrip().encode()),
    "numbered.jsonl": lambda path: write_jsonl(path, TABLE.to_pylist()),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_documents(tmp_path, name):
    WRITERS[name](tmp_path / name)
    store = prepared(tmp_path / name)
    assert texts(store) == TEXTS
    assert report(store)["documents_in"] == 3


@pytest.mark.parametrize(
    ("encoding", "ending", "setting"),
    [("utf-8", "\n", None), ("utf-8-sig", "\r\n", None), ("utf-16", "\r\n", None), ("cp1252", "\r", "cp1252")],
)
def test_text_files_as_people_save_them(tmp_path, encoding, ending, setting):
    (tmp_path / "in").mkdir()
    for i, text in enumerate(TEXTS):
        (tmp_path / "in" / f"{i}.txt").write_bytes(text.replace("\n", ending).encode(encoding))
    (tmp_path / "in" / ".DS_Store").write_bytes(b"\0\1")
    assert texts(prepared(tmp_path / "in", encoding=setting)) == TEXTS


def test_folders_globs_and_uris_name_their_sources(tmp_path):
    root = tmp_path / "in"
    for seed, name in enumerate(["books/a.jsonl", "books/deep/b.jsonl", "web-001.jsonl", "web-002.jsonl"]):
        write_jsonl(root / name, [prose(300, seed)])
    (root / "README.md").write_text("About this data set.\n")
    store = prepared(root)
    assert store.sources == ["books", "web"]
    assert store.index["id"].to_pylist()[1:3] == ["books/deep/b.jsonl:1", "web-001.jsonl:1"]
    assert prepared(root.as_uri()).fingerprint == store.fingerprint
    for pattern, seeds in [("*.jsonl", [2, 3]), ("*/*.jsonl", [0]), ("**/[ab].jsonl", [0, 1])]:
        found = prepared(root / pattern, tmp_path / f"out{seeds}")
        assert texts(found) == [prose(300, seed) for seed in seeds]


def test_markdown_beside_records_is_read_and_the_notes_left_out_are_named(tmp_path, capsys):
    write_jsonl(tmp_path / "in" / "a.jsonl", TEXTS[2:])
    (tmp_path / "in" / "guide.md").write_text(TEXTS[0])
    (tmp_path / "in" / "README.md").write_text("About this data set.\n")
    assert texts(prepared(tmp_path / "in")) == [TEXTS[2], TEXTS[0]]
    assert "README.md" in capsys.readouterr().err


def test_a_stray_text_file_does_not_turn_records_into_text(tmp_path):
    write_jsonl(tmp_path / "in" / "00001.json", TEXTS[1:])
    (tmp_path / "in" / "stray.txt").write_text(TEXTS[0])
    store = prepared(tmp_path / "in")
    assert (texts(store), store.sources) == ([*TEXTS[1:], TEXTS[0]], ["text"])


def test_a_store_inside_the_input_is_not_read_as_input(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", TEXTS)
    assert prepared(tmp_path, tmp_path / "store").fingerprint == prepared(tmp_path, tmp_path / "store").fingerprint
    with pytest.raises(UserError, match="is a token store"):
        prepared(tmp_path / "store")


def test_a_repository_is_one_document(tmp_path):
    files = {"x/a.py": b"a = 1", "x/logo.png": b"\x89PNG\xff", "x/lib/b.py": b"b = 2\n", "y/c.py": b"c = 3\n"}
    for name, content in files.items():
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_bytes(content)
    store = prepared(tmp_path / "in", format="repositories")
    assert texts(store) == ["# ==== x/a.py ====\na = 1\n# ==== x/lib/b.py ====\nb = 2\n", "# ==== y/c.py ====\nc = 3\n"]
    assert [(row["file"], row["reason"]) for row in dropped(store)] == [("x/logo.png", "bad_record")]


BAD_LINES = [
    b'{"text": "cut of',
    b"[1, 2]",
    b'{"body": "x"}',
    b'{"text": 5}',
    b'{"text": "\xff"}',
    b'{"text": "\\ud800"}',
]


@given(st.lists(st.sampled_from([None, b"", *BAD_LINES]), max_size=12), st.integers(20, 400), st.integers(10, 200))
def test_bad_records_are_located_wherever_parts_and_blocks_end(tmp_path_factory, lines, part, block):
    lines = [None, *lines]
    good = {i: f"Text number {i}." for i, line in enumerate(lines, 1) if line is None}
    path = tmp_path_factory.mktemp("bad") / "a.jsonl"
    path.write_bytes(
        b"\n".join(json.dumps({"text": good[i]}).encode() if i in good else line for i, line in enumerate(lines, 1))
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parts, "SMALLEST_PART", part)
        patch.setattr(readers, "BLOCK", block)
        store = prepared(path, max_removed=1)
    assert texts(store) == list(good.values())
    assert store.index["id"].to_pylist() == [f"a.jsonl:{i}" for i in good]
    bad = [("a.jsonl", i) for i, line in enumerate(lines, 1) if line]
    assert [(row["file"], row["line"]) for row in dropped(store)] == bad
    assert report(store)["bad_records"] == len(bad)


def test_null_empty_and_undecodable_rows_are_counted(tmp_path):
    pq.write_table(pa.table({"text": [b"One.", None, b" \n", b"\xff", b"Two."]}), tmp_path / "a.parquet")
    store = prepared(tmp_path / "a.parquet")
    assert texts(store) == ["One.", "Two."]
    assert [(row["line"], row["reason"]) for row in dropped(store)] == [
        (2, "bad_record"),
        (3, "empty"),
        (4, "bad_record"),
    ]


def test_a_source_column_of_addresses_is_folded(tmp_path):
    records = [{"text": f"Page {i}.", "source": f"site-{i}"} for i in range(300)]
    store = prepared(write_jsonl(tmp_path / "a.jsonl", records))
    assert (len(store.sources), store.sources[-1], len(texts(store))) == (256, "other", 300)


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("a.parquet", lambda path: path.write_bytes(b"PAR1 and no more"), r"Cannot read .*a\.parquet"),
        (
            "a.jsonl.gz",
            lambda path: path.write_bytes(gzip.compress(LINES.encode())[:-40]),
            r"Cannot read .*a\.jsonl\.gz",
        ),
        ("a.arrow", lambda path: path.write_bytes(b"not an Arrow file"), r"Cannot read .*a\.arrow"),
        ("a.parquet", lambda path: pq.write_table(pa.table({"body": TEXTS}), path), "text_column to one of body"),
        ("a.parquet", lambda path: pq.write_table(pa.table({"text": [[1]]}), path), "holds list"),
        ("a.jsonl", lambda path: write_jsonl(path, [{"body": "x"}]), r"a\.jsonl:1: .*text_column.*body"),
        ("a.json", lambda path: path.write_text(json.dumps([{"text": "x"}], indent=2)), "one object on each line"),
        ("a.txt", lambda path: path.write_bytes(TEXTS[0].encode("cp1252")), r"a\.txt.*encoding="),
        ("a.parquet", lambda path: pq.write_table(pa.table({"text": ["x"], "id": [[1]]}), path), "id_column"),
        ("a.csv", lambda path: path.write_text("text\nhello\n"), "format=text"),
        ("train.bin", lambda path: path.write_bytes("\xc6\u4e00\u4e8c".encode("utf-16-le")), r"name it \.npy"),
        ("a.jsonl", lambda path: path.write_text("\n\n"), "holds no text"),
        ("a.parquet", lambda path: pq.write_table(TABLE[:0], path), "holds no text"),
    ],
)
def test_unusable_files_are_named(tmp_path, name, write, message):
    write(tmp_path / name)
    with pytest.raises(UserError, match=message):
        prepared(tmp_path / name)


def test_a_readme_does_not_make_a_table_pass_for_text(tmp_path):
    (tmp_path / "README.md").write_text("About the data.")
    (tmp_path / "train.csv").write_text("id,text\n1,One.\n")
    with pytest.raises(UserError, match=r"train\.csv is in a format that is not read"):
        find_input(str(tmp_path), "auto")


def test_a_glob_takes_the_files_that_a_shell_would(tmp_path):
    for name in ("train.txt", "not_train.txt", "a/train.txt", "a/b/train-1.txt", "training/test.txt", "a/x.md"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("One.")

    def found(pattern):
        return {tmp_path / file.path for file in find_input(f"{tmp_path}/{pattern}", "auto").files}

    for pattern in ("**/train.txt", "**/train*", "*/train*", "a/**/*.txt", "*/**/t*.txt", "*.txt"):
        assert found(pattern) == {path for path in tmp_path.glob(pattern) if path.is_file()}, pattern
    assert found("**.txt") == found("**/*.txt")
