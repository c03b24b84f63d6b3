"""Media never costs text: not that of a text corpus with the same keys, nor a picture's second caption."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageDraw, ImageFont

from benchmarks.media import image_file, photograph
from k3train.data import TokenStore, prepare_store
from k3train.data.config import DataConfig, MediaConfig
from k3train.data.prepare.build import build, plan
from k3train.data.prepare.media import records as records_module
from k3train.errors import UserError
from tests.data.corpora import dropped, prepared, prose, write_jsonl
from tests.data.test_media import embedded, of_records, png, reasons, spelled

NOTES = {
    "addresses": ["https://example.org/a.jpg", "//example.org/b.png", None, "/static/logo.png"],
    "names": ["python:3.11", "", "dQw4w9WgXcQ", "none"],
    "lists": [["https://example.org/a.jpg"], [], None, ["https://example.org/b.mp4"] * 2],
    "objects": [{"url": "https://example.org/a.jpg", "width": 3}] * 4,
    "flags": [True, False, True, None],
}


@pytest.mark.parametrize("kind", NOTES)
def test_notes_under_a_media_key_change_nothing(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(records_module, "require_decoder", lambda _: pytest.fail("text needs no decoder"))
    texts = ["An <image> in a post.", prose(3000, 0), None, prose(500, 1)]
    rows = [{"text": text, "image": note, "videos": note} for text, note in zip(texts, NOTES[kind], strict=True)]
    plain = prepared(write_jsonl(tmp_path / "plain.jsonl", [{"text": text} for text in texts]))
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "x.parquet")
    for path in (write_jsonl(tmp_path / "x.jsonl", rows), tmp_path / "x.parquet"):
        store = prepared(path)
        assert store.fingerprint == plain.fingerprint
        assert [row["reason"] for row in dropped(store)] == ["bad_record"]


def test_a_file_among_addresses_is_read(tmp_path, capsys):
    names = ["https://example.org/a.jpg", "https://example.org/b.jpg", "5f3a"]
    store = of_records(tmp_path, [{"text": name, "image": name} for name in names], {"5f3a": png(0)})
    assert spelled(store) == [*names[:2], "[image 56x28|##]5f3a"]
    assert "read as text alone" in capsys.readouterr().err


def test_a_model_with_no_tower_gets_the_text_and_keeps_its_store(tmp_path, capsys):
    path = write_jsonl(tmp_path / "x.jsonl", [{"text": "A cat.", "image": embedded(png(0))}])
    config = DataConfig(str(path), cache=str(tmp_path / "cache"))
    assert TokenStore(prepare_store(config, 0, text_only=True)).media is None
    assert "Not read as media" in capsys.readouterr().err
    assert TokenStore(prepare_store(config, 0)).media
    released = plan(config, revision=4)._replace(config=replace(config, media=MediaConfig(columns=[])))
    build(released, tmp_path / "released")
    assert prepare_store(config, 0, tmp_path / "released", text_only=True) == tmp_path / "released"


def test_a_store_notices_the_files_that_its_records_name(tmp_path):
    path = write_jsonl(tmp_path / "x.jsonl", [{"text": name, "image": name} for name in ("a.png", "b.png")])
    config, folders = DataConfig(str(path), cache=str(tmp_path / "cache")), []
    for seed, name in enumerate(["a.png", "a.png", "b.png"]):  # there, changed, and no longer missing
        (tmp_path / name).write_bytes(png(seed))
        folders.append(prepare_store(config, 0))
        assert prepare_store(config, 0) == folders[-1]
    assert len({TokenStore(folder).fingerprint for folder in folders}) == 3
    assert prepare_store(config, 0, recorded=folders[0]) == folders[0]
    with pytest.raises(UserError, match="made from other input"):
        prepared(path, folders[0], held_out_tokens=config.held_out_tokens)


def test_captions_of_one_picture_stay_and_are_held_out_together(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(130, 28, 28), dtype=np.uint8)
    images = [embedded(image_file(Image.fromarray(pixels), "PNG")) for pixels in noise]
    records = [{"text": f"{i}: caption {n}.", "image": image} for n in range(3) for i, image in enumerate(images, 100)]
    store = of_records(tmp_path, records, held_out_tokens=1000)
    train, held = (Counter(text.partition(":")[0] for text in spelled(store, split)) for split in ("train", "held_out"))
    assert held
    assert not set(train) & set(held)
    assert list((train + held).values()) == [3] * 130
    given = write_jsonl(tmp_path / "held.jsonl", [records[0] | {"text": "Asked in other words."}])
    assert len(dropped(prepared(tmp_path / "all.jsonl", held_out_path=str(given)))) == 3


def test_posts_that_share_a_logo_stay(tmp_path):
    logo = photograph((120, 120), 0)
    files = {"logo.png": image_file(logo, "PNG"), "logo.jpg": image_file(logo)}
    records = [{"text": prose(100, seed), "image": "logo.png"} for seed in range(200)]
    records += [{"id": "post", "text": prose(600, 200), "image": "logo.jpg"}]
    records += [{"id": "reprint", "text": prose(600, 200), "image": "logo.png"}]
    store = of_records(tmp_path, records, files, held_out_tokens=1000)
    assert reasons(store) == {"reprint": "perceptual_duplicate"}
    assert store.held_out_tokens


def test_large_pages_that_differ_in_one_digit_stay(tmp_path):
    def page(total):
        image = Image.new("L", (1920, 1080), "white")
        ImageDraw.Draw(image).text((80, 80), f"{prose(900, 0)}Total: {total}", "black", ImageFont.load_default(13))
        return embedded(image_file(image, "PNG"))

    assert not dropped(of_records(tmp_path, [{"text": str(total), "image": page(total)} for total in (1234, 1235)]))
