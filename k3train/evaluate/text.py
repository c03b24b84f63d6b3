"""Finds the text to score a model on: its run's held-out split, or other text in the model's own tokens."""

from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from k3train.data import TokenStore, prepare_store
from k3train.data.config import DataConfig
from k3train.data.store import is_store
from k3train.errors import UserError, require
from k3train.evaluate.trained import Trained
from k3train.train.saved_tokenizer import same_tokens

MOST_COMPARED = 10_000  # documents; where ids repeat, every one may have a namesake
SHORTEST_COMPARED = 32  # bytes; shorter texts agree by chance


def held_out_store(data: DataConfig, trained: Trained) -> TokenStore:
    store = trained.store if data.path is None and data.held_out_path is None else _named(data, trained)
    if not store:
        fix = "add data.path= with the store that it was trained on, or data.held_out_path= with documents to score"
        raise UserError(f"{trained.folder} does not say which text its model has not seen: {fix}.")
    require(
        store.held_out_tokens, f"{store.folder} holds no text out: add data.held_out_path= with documents to score."
    )
    require(
        store.vocab_size <= trained.config.vocab,
        f"The tokeniser has {store.vocab_size} ids and the model only {trained.config.vocab}: restore its own.",
    )
    require(not store.media or trained.vision, f"{store.folder} has images, and the model no vision tower: use text.")
    return store


def _named(data: DataConfig, trained: Trained) -> TokenStore:
    ours = trained.tokenizer.vocabulary
    if data.path is None or not is_store(Path(data.path).expanduser()):
        files = trained.tokenizer.folder
        data = replace(data, tokenizer=str(files) if files.exists() else "bytes", end_of_text=ours.end_of_text)
    store = TokenStore(prepare_store(data, 0, text_only=not trained.config.vision.layers))
    theirs = store.vocabulary  # it may differ by the markers of images, which stand for no text
    alike = ours.end_of_text == theirs.end_of_text and ours.token_bytes.sum() == theirs.token_bytes.sum()
    require(
        alike and same_tokens(ours, theirs),
        f"{store.folder} has other tokens than the model's: give its documents as data.path instead.",
    )
    if data.held_out_path is None and (seen := _trained_on(store, trained)):
        raise UserError(
            f"data.path={data.path} holds out text that this run had for training, such as {seen}: leave data.path out "
            "to score the run's own split, or name unseen documents with data.held_out_path=."
        )
    return store


def _trained_on(store: TokenStore, trained: Trained) -> str | None:
    """A held-out document whose first half the run's store, if it is still there, has for training under that id."""
    try:
        own = trained.store
    except UserError:
        return None
    if not own or own.fingerprint == store.fingerprint:
        return None
    held, train = store.index[store.manifest["train_documents"] :], own.index[: own.manifest["train_documents"]]
    namesakes = pc.index_in(train["id"], held["id"].combine_chunks())
    for row in pc.indices_nonzero(pc.is_valid(namesakes))[:MOST_COMPARED].to_pylist():
        text = _text(store, held, namesakes[row].as_py())
        if len(text) >= SHORTEST_COMPARED and text[: len(text) // 2] in _text(own, train, row):
            return train["id"][row].as_py()
    return None


def _text(store: TokenStore, index: pa.Table, row: int) -> bytes:
    return store.vocabulary.decode(store.tokens[index["start"][row].as_py() :][: index["size"][row].as_py()])
