"""Documents with images and video: their formats, their pixels, and what the filters make of them."""

import base64
import io
import json
import os
import struct
import tarfile
import zlib
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageDraw, ImageFont

from benchmarks.media import image_file, panning, photograph, video_file
from k3train.data import TokenStore
from k3train.data.config import MediaConfig
from k3train.data.media import pixels
from k3train.errors import UserError
from tests.data.corpora import dropped, prepared, prose, report, write_jsonl

HERE = Path(__file__).parent


def png(seed, size=(56, 28)):
    return image_file(photograph(size, seed), "PNG")


def embedded(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def items_of(store):
    return store.media.items(0, np.array([0]), np.array([len(store.tokens)])) if store.media else []


def spelled(store, split="train"):
    """Each document, with an item as [header|placeholders]."""
    markers, documents = store.media.markers, []
    names = {markers.begin: b"[", markers.content: b"|", markers.pad: b"#", markers.end: b"]"}
    for tokens in store.documents(split):
        pieces = store.vocabulary.pieces.take(tokens).to_pylist()
        documents.append(b"".join(names.get(t, piece) for t, piece in zip(tokens, pieces, strict=True)).decode())
    return documents


def of_records(folder, records, files=None, **settings):
    for name, data in (files or {}).items():
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_bytes(data)
    return prepared(write_jsonl(folder / "all.jsonl", records), **settings)


def of_files(folder, files, **settings):
    """A document for each file, named as the file is."""
    records = [{"id": name, "text": f"About {name}", "image": name} for name in files]
    return of_records(folder, records, files, **{"max_removed": 1, **settings})


def reasons(store):
    return {row["id"]: row["reason"] for row in dropped(store)}


def write_tar(path, members):
    with tarfile.open(path, "w:gz" if path.suffix == ".tgz" else "w") as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            if isinstance(data, Path):
                member.type, member.linkname, data = tarfile.SYMTYPE, str(data), b""
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


def test_preprocessing_gives_the_released_pixel_values():
    """The second image is shrunk, and the first and the clip are padded. Transparency shows the chessboard."""
    folder = HERE / "golden"
    expected = np.load(folder / "patches.npz")
    for name, grid in (("image_0", (1, 4, 10)), ("image_1", (1, 8, 10)), ("video_0", (3, 6, 4))):
        found = pixels.preprocess([path.read_bytes() for path in sorted(folder.glob(f"{name}*.png"))], 48)
        assert found[1] == grid
        assert np.array_equal(found[0], expected[name])


@pytest.mark.parametrize(
    ("size", "tokens"), [((640, 480), 414), ((13, 15), 1), ((3584, 3584), 16384), ((1861, 7041), 16817)]
)
def test_an_image_takes_the_released_number_of_positions(size, tokens):
    assert np.prod(pixels.grid_of(1, pixels.fitted(size))) == 4 * tokens


def test_the_loader_gives_what_preprocessing_gives(tmp_path):
    """Stored as they came, or, where they are far too large, already shrunk."""
    see_through = photograph((150, 120), 2).convert("RGBA")
    see_through.putalpha(photograph((150, 120), 3).convert("L"))
    files = {"a.png": png(0), "b.jpg": image_file(photograph((500, 300), 1)), "c.png": image_file(see_through, "PNG")}
    store = of_files(tmp_path, files, media=MediaConfig(max_patches=48))
    for item, data in zip(items_of(store), files.values(), strict=True):
        patches, grid = pixels.preprocess([data], 48)
        assert item.grid == grid
        assert np.array_equal(item.decode(), patches)
    assert spelled(store)[1].startswith("[image 500x300|#")


def test_orientation_colour_spaces_and_transparency(tmp_path):
    photo, exif = photograph((56, 28), 0), Image.Exif()
    exif[0x0112] = 6
    rgb, grey = np.asarray(photo), np.asarray(photo.convert("L"))
    as_rgb, clear = np.stack([grey] * 3, -1), Image.new("P", (56, 28))
    board = np.where((np.indices((28, 56, 3))[:2] // 8).sum(0) % 2, 180, 255)
    turned = photo.transpose(Image.Transpose.ROTATE_90)
    odd = b"Exif\0\0II*\0" + struct.pack("<IH HHII HHI4s I", 8, 2, 0x0112, 3, 1, 6, 0x011A, 2, 3, b"72", 0)
    cases = {
        "turned.jpg": (image_file(turned, exif=exif, quality=100, subsampling=0), rgb),
        "turned.webp": (image_file(turned, "WEBP", exif=exif, lossless=True), rgb),
        "turned.tif": (image_file(turned, "TIFF", exif=exif), rgb),
        "cmyk.jpg": (image_file(photo.convert("CMYK"), quality=100), rgb),
        "grey.png": (image_file(Image.fromarray(grey), "PNG"), as_rgb),
        "deep.png": (image_file(Image.fromarray(grey.astype(np.uint16) * 257), "PNG"), as_rgb),
        "palette.gif": (image_file(clear, "GIF", transparency=0), board),
        "alpha.png": (image_file(Image.new("LA", (56, 28)), "PNG"), board),
        "deep and clear.png": (image_file(Image.new("I;16", (56, 28), 300), "PNG", transparency=300), board),
        "dark.pgm": (image_file(Image.fromarray(grey.astype(np.uint16)), "PPM"), 0),
        "wrong profile.jpg": (image_file(photo.convert("CMYK"), quality=100, icc_profile=b"junk"), rgb),
        "junk for exif.png": (image_file(photo, "PNG", exif=b"Exif\0\0junkjunk"), rgb),
        "odd tag.jpg": (image_file(turned, exif=odd, quality=100, subsampling=0), rgb),
    }
    store = of_files(tmp_path, {name: case[0] for name, case in cases.items()}, media=MediaConfig(filters=[]))
    for item, (name, (_, expected)) in zip(items_of(store), cases.items(), strict=True):
        assert abs(item.decode.read()[0].astype(int) - expected).max() <= 4, name
    assert all(document.startswith("[image 56x28|##]") for document in spelled(store))


def test_every_format_gives_the_same_store(tmp_path):
    a, b, c = png(0), png(1, (28, 28)), png(2)
    texts = ["One.", "Two <image> and <image> three.", "No picture, and <image> is plain <|media_pad|> text."]
    for name in ("paths/pictures", "folder", "imagefolder"):
        (tmp_path / name).mkdir(parents=True)
    for name, data in {"a": a, "b": b, "c": c}.items():
        (tmp_path / f"paths/pictures/{name}.png").write_bytes(data)
        (tmp_path / f"imagefolder/{name}.png").write_bytes(data)
    named = [["pictures/a.png"], ["pictures/b.png", str(tmp_path / "paths/pictures/c.png")], []]
    write_jsonl(tmp_path / "paths/x.jsonl", [{"text": t, "images": n} for t, n in zip(texts, named, strict=True)])
    named = ["a.png", ["b.png", "c.png"], None]
    lines = [{"text": text, "file_name": name} for text, name in zip(texts, named, strict=True)]
    write_jsonl(tmp_path / "imagefolder/metadata.jsonl", lines)
    images = [[{"bytes": data, "path": None} for data in row] for row in ([a], [b, c], [])]
    pq.write_table(pa.table({"text": texts, "images": images}), tmp_path / "x.parquet")
    lists = {
        "texts": [[None, texts[0]], ["Two ", None, " and ", None, " three."], [texts[2]]],
        "images": [[a, None], [None, b, None, c, None], [None]],
    }
    with pa.ipc.new_stream(tmp_path / "x.arrow", pa.table(lists).schema) as writer:
        writer.write(pa.table(lists))
    content = [{"type": "image", "image": embedded(a)}, {"type": "text", "text": texts[0]}]
    lines = [{"content": content}, {"caption": texts[1], "image": [embedded(b), embedded(c)]}, texts[2]]
    write_jsonl(tmp_path / "x.jsonl", lines)
    members = {"0.txt": texts[0].encode(), "1.10.png": c, "1.9.png": b, "0.png": a, "2.txt": texts[2].encode()}
    members |= {"1.json": json.dumps({"caption": texts[1], "image": "once/here.png"}).encode(), "._0.png": b"junk"}
    inputs = ["paths", "imagefolder", "x.parquet", "x.arrow", "x.jsonl"]
    inputs += [write_tar(tmp_path / name, members) for name in ("x.tar", "x.tgz")]
    stores = [prepared(tmp_path / name) for name in inputs]
    assert spelled(stores[0]) == [
        "[image 56x28|##]One.",
        "Two [image 28x28|#] and [image 56x28|##] three.",
        texts[2],
    ]
    assert [store.fingerprint for store in stores] == [stores[0].fingerprint] * len(stores)
    assert report(stores[0])["media"] == {"files_in": 3, "images_kept": 3, "clips_kept": 0, "tokens_kept": 47}
    assert report(stores[0])["tokens_kept"] + 3 == stores[0].train_tokens

    for name, data in {"a.v1.png": a, "a.v1.txt": b"\xef\xbb\xbfOne.\r\n", "a.v2.PNG": c}.items():
        (tmp_path / "folder" / name).write_bytes(data)
    assert spelled(prepared(tmp_path / "folder")) == ["[image 56x28|##]One.\n", "[image 56x28|##]"]


def test_media_is_never_dropped_in_silence(tmp_path, capsys):
    """Not for its caption, nor because the first lines of the file have none, nor under a key that is not known."""
    captions = ["A cat.", "A cat.", "", "x" * 900, prose(900, 0), prose(900, 0) + "!"]
    lines = [prose(1000, seed) for seed in range(1, 80)]
    lines += [{"text": text, "image": embedded(png(seed))} for seed, text in enumerate(captions)]
    lines += [{"text": prose(3000, 99), "image": embedded(png(seed))} for seed in (10, 11)]
    store = of_records(tmp_path / "a", lines)
    assert (len(store.media), dropped(store)) == (8, [])

    lines = [{"text": "A cat.", "photo": "cat.png"}]
    assert of_records(tmp_path / "b", lines, {"cat.png": png(0)}).media is None
    assert "media.columns=[photo]" in capsys.readouterr().err
    with pytest.raises(UserError, match="no record names any"):
        prepared(tmp_path / "b")
    assert len(prepared(tmp_path / "b", media=MediaConfig(columns=["photo"])).media) == 1
    text_alone = prepared(tmp_path / "a/all.jsonl", media=MediaConfig(columns=[]))
    assert (text_alone.media, text_alone.manifest["version"], text_alone.vocab_size) == (None, 1, 257)


def test_unusable_media_is_dropped_with_its_reason(tmp_path):
    jpeg, good = image_file(photograph((200, 200), 1)), png(2, (99, 99))
    header = b"IHDR" + struct.pack(">II", 50_000, 50_000) + good[24:29]
    frames = panning((96, 64), 48, 0)
    videos = {
        "mkv": video_file(frames),
        "avi": video_file(frames, format="avi"),
        "mp4": video_file(frames, format="mp4"),
    }
    files = {
        "good.png": png(0),
        "cut.jpg": jpeg[: len(jpeg) // 2],
        "flipped.png": good[:500] + b"\0\1\2\3" + good[504:],
        "page.jpg": b"<html>Not found</html>",
        "empty.png": b"",
        "script.eps": image_file(photograph((28, 28), 0), "EPS"),
        "huge.png": good[:12] + header + struct.pack(">I", zlib.crc32(header)) + good[33:],
        "wide.png": png(3, (300, 200)),
        "wide.mkv": video_file(panning((300, 200), 2, 0)),
        "long.mkv": video_file(panning((32, 32), 60, 0)),
        **{f"cut.{name}": data[: len(data) * 3 // 4] for name, data in videos.items()},
    }
    store = of_files(tmp_path, files, media=MediaConfig(max_pixels=50_000, max_frames=50))
    too_large = dict.fromkeys(["huge.png", "wide.png", "wide.mkv", "long.mkv"], "media_too_large")
    assert reasons(store) == dict.fromkeys(list(files)[1:], "corrupt_media") | too_large
    assert len(store.media) == 1
    assert (store.folder / "media.bin").read_bytes() == files["good.png"]
    thin = {"good.png": png(0), "thin.png": image_file(Image.new("1", (1, 300_000)), "PNG")}
    assert reasons(of_files(tmp_path, thin)) == {"thin.png": "media_too_large"}


def test_only_files_inside_the_input_are_read(tmp_path, monkeypatch):
    folder = tmp_path / "input"
    folder.mkdir()
    monkeypatch.chdir(folder)  # where FFmpeg would look for what a playlist names
    os.mkfifo(folder / "pipe.png")
    (tmp_path / "private.png").write_bytes(png(1))
    (folder / "other.mkv").write_bytes(video_file(panning((32, 32), 12, 0)))
    files = {"good.png": png(0), "list.mp4": b"ffconcat version 1.0\nfile other.mkv\n"}
    names = [*files, "../private.png", str(tmp_path / "private.png"), f"file://{folder}/good.png", "pipe.png", "no.png"]
    records = [{"id": name, "text": name, "image": name} for name in names]
    store = of_records(folder, records, files, max_removed=1)
    assert reasons(store) == dict.fromkeys(names[2:], "missing_media") | {"list.mp4": "corrupt_media"}
    wider = prepared(folder / "all.jsonl", max_removed=1, media=MediaConfig(root=str(tmp_path), filters=[]))
    assert len(wider.media) == 3

    members = {"../up.png": png(2), "../up.txt": b"Up.", "link.png": tmp_path / "private.png", "link.txt": b"Link."}
    store = prepared(write_tar(folder / "x.tar", members))
    assert (len(store.media), reasons(store)) == (1, {"link": "missing_media"})
    assert not (tmp_path / "up.png").exists()
    (folder / "cut.tar").write_bytes((folder / "x.tar").read_bytes()[: 512 * -(-len(png(2)) // 512) + 512])
    with pytest.raises(UserError, match="cut off"):
        prepared(folder / "cut.tar")


def test_losing_most_media_stops_the_job_until_it_is_mended(tmp_path):
    path = write_jsonl(tmp_path / "x.jsonl", [{"text": "A cat.", "image": "cat.png"}])
    with pytest.raises(UserError, match=r"1 of 1 images.*cat\.png: there is no such file"):
        prepared(path, tmp_path / "store")
    (tmp_path / "cat.png").write_bytes(png(0))
    assert len(prepared(path, tmp_path / "store").media) == 1


def test_an_article_outlives_its_junk_and_its_broken_image(tmp_path):
    first, second = prose(9000, 0), prose(9000, 1)
    junk = base64.encodebytes(np.random.default_rng(0).bytes(4000)).decode()
    record = {"text": f"{first}{junk}{second}<image>Middle.<image>End", "images": [embedded(png(0)), "gone.png"]}
    store = of_records(tmp_path, [record])
    assert spelled(store) == [f"{first}{second}[image 56x28|##]Middle.End"]
    assert [row["reason"] for row in dropped(store, "cuts")] == ["encoded", "missing_media"]


def test_copies_of_pictures_go_and_lookalikes_stay(tmp_path):
    def slide(text, colour="black"):
        image = Image.new("RGB", (400, 300), "white")
        ImageDraw.Draw(image).rectangle((0, 0, 400, 40), colour)
        ImageDraw.Draw(image).text((40, 100), text, "black", ImageFont.load_default(20))
        return image_file(image, "PNG")

    photo, frames = photograph((320, 240), 0), panning((160, 120), 24, 1)
    files = {"photo.png": image_file(photo, "PNG"), "film.mkv": video_file(frames)}
    files |= {"1.png": slide("Total: 1234"), "2.png": slide("Total: 1284"), "3.png": slide("Total: 1234", "darkred")}
    copies = {"small.jpg": image_file(photo.resize((200, 150))), "again.webp": image_file(photo, "WEBP")}
    store = of_files(tmp_path, files | copies | {"film.mp4": video_file(frames, format="mp4", crf=20)})
    assert {(row["id"], row["reason"], row["original"]) for row in dropped(store)} == {
        ("small.jpg", "perceptual_duplicate", "photo.png"),
        ("again.webp", "perceptual_duplicate", "photo.png"),
        ("film.mp4", "perceptual_duplicate", "film.mkv"),
    }

    records = [
        {"id": "first", "text": prose(3000, 0), "image": "photo.png"},
        {"id": "same photograph", "text": prose(3000, 1), "image": "photo.png"},
        {"id": "one of two", "text": "Two pictures.", "images": ["photo.png", "1.png"]},
        {"id": "reprint", "text": prose(3000, 0) + "The end.", "image": "small.jpg"},
        {"id": "exact", "text": prose(3000, 0), "image": "photo.png"},
    ]
    assert reasons(of_records(tmp_path, records)) == {"reprint": "perceptual_duplicate", "exact": "duplicate"}


def test_video_becomes_clips_without_its_still_stretches(tmp_path):
    frames = panning((84, 56), 48, 0)
    frames[24:24] = [frames[23]] * 48
    store = of_files(tmp_path, {"film.mkv": video_file(frames, crf=10), "still.mkv": video_file([frames[0]] * 24)})
    starts = [0, 0.5, 1, 3, 3.5]
    assert spelled(store) == ["".join(f"[video 84x56 00:00:{t:06.3f}|######]" for t in starts) + "About film.mkv"]
    for item, start in zip(items_of(store), starts, strict=True):
        expected = pixels.patches(frames[int(24 * start) :: 3][:4])
        assert abs(item.decode().astype(int) - expected).mean() < 6
    assert reasons(store) == {"still.mkv": "static_video"}
    assert dropped(store, "cuts")[0]["excerpt"] == "film.mkv: nothing moves from 00:00:01.500 to 00:00:03.000"


def test_video_is_shown_as_a_player_shows_it(tmp_path):
    """A phone's video is turned by its header. Frames may also be given as images."""
    frames = panning((84, 56), 5, 0)
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("libx264", 8, {"crf": "10"}, width=84, height=56)
        stream.set_display_rotation(-90)
        for frame in [*(av.VideoFrame.from_ndarray(frame, "rgb24") for frame in frames), None]:
            container.mux(stream.encode(frame))
    upright = [np.rot90(frame, -1) for frame in frames]
    as_images = [embedded(image_file(Image.fromarray(frame), "PNG")) for frame in upright]
    records = [{"text": "Turned.", "video": "phone.mp4"}, {"text": "Frames.", "video": as_images}]
    items = items_of(of_records(tmp_path, records, {"phone.mp4": file.getvalue()}, deduplicate=False))
    assert [item.grid for item in items] == [(4, 6, 4), (1, 6, 4)] * 2
    for item in items[::2]:
        assert abs(item.decode().astype(int) - pixels.patches(upright[:4])).mean() < 6


def test_video_keeps_the_colours_of_its_own_matrix(tmp_path):
    """These values are (200, 40, 90) in BT.709, which HD video uses."""
    planes = np.tile(np.array([83, 134, 196], np.uint8)[:, None, None], (1, 32, 32))
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("libx264", 8, {"colorspace": "bt709"}, width=32, height=32, pix_fmt="yuv444p")
        for frame in (av.VideoFrame.from_ndarray(planes, "yuv444p"), None):
            container.mux(stream.encode(frame))
    (item,) = items_of(of_files(tmp_path, {"hd.mp4": file.getvalue()}))
    assert abs(item.decode.read()[0] - np.array([200, 40, 90])).max() <= 4


def test_a_title_that_is_not_utf8_does_a_video_no_harm(tmp_path):
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        container.metadata["title"] = "Cafe au lait"
        stream = container.add_stream("libx264", 8, width=84, height=56)
        for frame in [*(av.VideoFrame.from_ndarray(frame, "rgb24") for frame in panning((84, 56), 4, 0)), None]:
            container.mux(stream.encode(frame))
    before, _, after = file.getvalue().partition(b"Cafe")
    assert after and len(items_of(of_files(tmp_path, {"old.mp4": before + "Café".encode("latin-1") + after}))) == 1


def k3_tokenizer(folder):
    ranks = (f"{base64.b64encode(bytes([byte])).decode()} {byte}\n" for byte in range(256))
    (folder / "tiktoken.model").write_text("".join(ranks))
    return str(folder / "tiktoken.model")


def full_tokenizer(folder):
    """Its ids fill 16 bits. It has one marker of its own, and another as ordinary text."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["?", "<|media_end|>", *map(str, range(65_532))]
    tokenizer = Tokenizer(models.WordLevel({word: token for token, word in enumerate(words)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<|media_pad|>", "<|endoftext|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder / "tokenizer.json")


@pytest.mark.parametrize(
    ("tokenizer", "markers"),
    [
        (lambda _: "bytes", (257, 258, 260, 259)),
        (lambda _: "bpe:300", (300, 301, 303, 302)),
        (k3_tokenizer, (274, 275, 277, 276)),
        (full_tokenizer, (65_536, 65_537, 65_534, 65_538)),
    ],
)
def test_markers_have_ids_of_their_own_in_every_vocabulary(tmp_path, tokenizer, markers):
    text = "<|media_begin|> <|media_content|> <|media_pad|> <|media_end|> " + prose(800, 0)
    store = of_records(tmp_path, [{"text": text, "image": embedded(png(0))}], tokenizer=tokenizer(tmp_path))
    assert store.media.markers == markers
    assert [int((store.tokens == marker).sum()) for marker in markers] == [1, 1, 2, 1]
    assert store.vocab_size > max(markers)
    assert not store.vocabulary.token_bytes[list(markers)].any()


def test_the_fingerprint_covers_the_pixels_and_not_the_workers(tmp_path):
    records = [{"text": f"Picture {seed}.", "image": embedded(png(seed))} for seed in range(12)]
    records = [{"text": "A film.", "video": embedded(video_file(panning((84, 56), 24, 0), format="mp4"))}, *records]
    one, two = of_records(tmp_path, records, workers=1), prepared(tmp_path / "all.jsonl", workers=2)
    assert all((one.folder / x).read_bytes() == (two.folder / x).read_bytes() for x in ["store.json", "media.arrow"])
    other = of_records(tmp_path, [*records[:-1], records[-1] | {"image": embedded(png(99))}])
    assert np.array_equal(one.tokens, other.tokens)
    assert one.fingerprint != other.fingerprint


def test_a_store_of_version_2_opens():
    store = TokenStore(HERE / "stores/version-2")
    assert spelled(store) == ["Red: [image 28x28|#].", "[video 28x28 00:00:00.000|#]Brighter.", "Text alone."]
    image, clip = (item.decode() for item in items_of(store))
    assert image.mean(axis=(0, 2, 3)).tolist() == [255, 0, 0]
    assert np.allclose(clip.reshape(3, -1).mean(axis=1), [0, 100, 200], atol=2)
