"""Puts a tokeniser's files in a folder: copied from a path, downloaded from the hub, or trained."""

import json
import re
import shutil
from contextlib import suppress
from pathlib import Path

from k3train.errors import UserError, require

JSON_FILE, TIKTOKEN_FILE, CONFIG_FILE = "tokenizer.json", "tiktoken.model", "tokenizer_config.json"
_PRINTABLE = {*range(33, 127), *range(161, 173), *range(174, 256)}
ALPHABET = {byte: 256 + i for i, byte in enumerate(sorted(set(range(256)) - _PRINTABLE))}
"""A byte-level tokenizer.json writes a printable byte as itself, and the others as these characters."""


def local_files(name: str) -> list[Path]:
    """The tokeniser file that `name` is or holds, and its config if there is one. Empty for a hub name."""
    path = Path(name).expanduser()
    if name == "bytes" or not path.exists():
        return []
    main = next((path / file for file in (JSON_FILE, TIKTOKEN_FILE) if (path / file).exists()), path)
    require(
        main.is_file() and (main.suffix == ".json" or main.name == TIKTOKEN_FILE),
        f"tokenizer={name} is not a tokeniser: give a {JSON_FILE}, K3's {TIKTOKEN_FILE}, or their folder.",
    )
    return [file for file in (main, main.with_name(CONFIG_FILE)) if file.exists()]


def fetch(name: str, folder: Path) -> None:
    """Copies a tokeniser's files into `folder`, from a path or from the Hugging Face hub."""
    main, *config = local_files(name) or _download(name)
    shutil.copyfile(main, folder / (TIKTOKEN_FILE if main.name == TIKTOKEN_FILE else JSON_FILE))
    for file in config:
        shutil.copyfile(file, folder / CONFIG_FILE)


def _download(name: str) -> list[Path]:
    choices = "use bytes, bpe:SIZE, the path of a tokeniser, or a hub name such as openai-community/gpt2"
    is_hub_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) and not name.endswith((".json", ".model"))
    require(is_hub_name, f"tokenizer={name} does not exist: {choices}.")

    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    def download(file: str) -> list[Path]:
        with suppress(EntryNotFoundError):
            return [Path(hf_hub_download(name, file))]
        return []

    try:
        main = download(JSON_FILE) or [Path(hf_hub_download(name, TIKTOKEN_FILE))]
        return main + download(CONFIG_FILE)
    except (OSError, ValueError, EntryNotFoundError) as error:
        reason = " ".join(str(error).split()).rstrip(".")
        raise UserError(f"tokenizer={name} is no path, and the hub does not give it ({reason}): {choices}.") from None


def train(name: str, texts: list[bytes], folder: Path) -> None:
    """Writes a byte-level BPE with the number of ids in `name`, the last of them end-of-text."""
    from gigatoken import train_bpe

    size = name.removeprefix("bpe:")
    require(size.isdecimal() and int(size) > 257, f"tokenizer={name} has no valid size: use bpe:258 or more.")
    pieces, merges = train_bpe(b"\n".join(texts), int(size) - 1, [])

    def written(piece: bytes) -> str:
        return piece.decode("latin-1").translate(ALPHABET)

    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    description = {
        "version": "1.0",
        "added_tokens": [{"id": len(pieces), "content": "<|endoftext|>", "special": True, **flags}],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": {written(piece): token for token, piece in sorted(pieces.items())},
            "merges": [[written(left), written(right)] for left, right in merges],
        },
    }
    (folder / JSON_FILE).write_text(json.dumps(description), encoding="utf-8")
