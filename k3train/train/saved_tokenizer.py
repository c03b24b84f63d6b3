"""The tokeniser that a model was trained with. A checkpoint has a copy, so it outlives its token store."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from k3train.data.prepare.tokenizer_files import JSON_FILE, TIKTOKEN_FILE
from k3train.data.store import TokenStore
from k3train.data.vocabulary import Vocabulary
from k3train.model.pretrained import released_setting
from k3train.train.checkpoint import TOKENIZER, Checkpoint
from k3train.train.saved_weights import saved_store

if TYPE_CHECKING:
    from k3train.data.prepare.tokenizer import Tokenizer


class SavedTokenizer(NamedTuple):
    folder: Path  # missing where tokens are bytes
    end_of_text: int
    markers: dict[str, int]  # of images and clips, if it saw any

    @classmethod
    def of(cls, store: TokenStore) -> "SavedTokenizer":
        return cls(store.folder / TOKENIZER, store.end_of_text, store.media.markers._asdict() if store.media else {})

    def load(self) -> "Tokenizer":
        from k3train.data.prepare.tokenizer import Tokenizer

        return Tokenizer(self.folder, self.end_of_text)


def saved_tokenizer(checkpoint: Checkpoint, moved_to: str | None = None, otherwise: str = "") -> SavedTokenizer:
    """Its own copy, unless a store is named. One without a copy has only its store's; see `saved_store`."""
    if (own := checkpoint.manifest.get(TOKENIZER)) and not moved_to:
        return SavedTokenizer(checkpoint.path / TOKENIZER, own["end_of_text"], own["markers"])
    return SavedTokenizer.of(saved_store(checkpoint, moved_to, otherwise))


def released_tokenizer(folder: Path) -> SavedTokenizer | None:
    found = (folder / JSON_FILE).exists() or (folder / TIKTOKEN_FILE).exists()
    ends = released_setting(folder, "eos_token_id")  # one id, or several
    return SavedTokenizer(folder, ends[0] if isinstance(ends, list) else ends, {}) if found else None


def same_tokens(first: Vocabulary, second: Vocabulary) -> bool:
    """Whether each id that both have stands for the same text. One may have more, such as the markers of images."""
    size = min(first.size, second.size)
    return first.pieces[:size].equals(second.pieces[:size])
