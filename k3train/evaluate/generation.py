"""Continues a prompt with tokens drawn from a trained model, and prints the text as it comes."""

import codecs
import re
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from k3train.config.generate import MOST_CHARACTERS, GenerateConfig
from k3train.data.vocabulary import Vocabulary
from k3train.errors import UserError, require
from k3train.evaluate.decoding import Decoder
from k3train.evaluate.trained import Trained
from k3train.model.packing import Packing
from k3train.model.stack import K3

CONTROLS = re.compile("[\0-\b\v-\x1f\x7f-\x9f]")  # a terminal would obey them, and a young model draws any byte


def generate(settings: GenerateConfig) -> None:
    text, trained = _prompt(settings), Trained(settings)
    require(len(text) <= MOST_CHARACTERS, f"The prompt has more than {MOST_CHARACTERS:,} characters: shorten it.")
    vocabulary = trained.tokenizer.vocabulary
    require(
        vocabulary.size <= trained.config.vocab,
        f"The tokeniser has {vocabulary.size} kinds of token and the model {trained.config.vocab}: use its own.",
    )
    pieces = trained.tokenizer.encode_long(np.frombuffer(text.encode(), np.uint8)) if text else ()
    prompt = np.concatenate([[vocabulary.end_of_text], *pieces], dtype=np.int64)  # documents start so in training
    if trained.longest_row and len(prompt) > trained.longest_row:
        note = f"The prompt has {len(prompt):,} tokens; the model was trained on rows of up to {trained.longest_row:,}."
        print(note, file=sys.stderr)
    tokens = continuation(trained.model, torch.from_numpy(prompt), vocabulary, settings)
    shown = partial(CONTROLS.sub, "\N{REPLACEMENT CHARACTER}") if sys.stdout.isatty() else str
    print(shown(text), end="", flush=True)
    # A character may take several tokens, and is held back until it is whole.
    for piece in codecs.iterdecode((vocabulary.decode(np.array([token])) for token in tokens), "utf-8", "replace"):
        print(shown(piece), end="", flush=True)
    print()


def continuation(model: K3, prompt: Tensor, vocabulary: Vocabulary, settings: GenerateConfig) -> Iterator[int]:
    """New tokens, up to end-of-text. Only those that stand for text are drawn: no image could follow its marker."""
    unwritten = torch.from_numpy(vocabulary.token_bytes == 0)
    unwritten[vocabulary.end_of_text] = False
    device = model.head.device
    generator, tokens = torch.Generator(device).manual_seed(settings.seed), prompt.to(device)
    decoder = Decoder(model, Packing.of_rows(1, len(prompt) + settings.tokens, device))
    for _ in range(settings.tokens):
        logits = decoder.logits(tokens, settings.chunk)[: vocabulary.size]
        require(logits.isfinite().all(), "The model's logits are not finite: name an earlier checkpoint with step=.")
        chances = probabilities(logits.masked_fill(unwritten.to(device), -torch.inf), settings)
        tokens = torch.multinomial(chances, 1, generator=generator)
        if int(tokens) == vocabulary.end_of_text:
            return
        yield int(tokens)


def probabilities(logits: Tensor, settings: GenerateConfig) -> Tensor:
    """Of each token, after the temperature, then top-k, then top-p. They are not scaled to sum to 1 again."""
    ranked, order = logits.double().sort(descending=True, stable=True)
    ranked = ranked[: settings.top_k or None] if settings.temperature else ranked[:1]
    chances = ((ranked - ranked[0]) / (settings.temperature or 1)).softmax(0)
    chances *= chances.cumsum(0) - chances < settings.top_p
    return chances.new_zeros(len(logits)).scatter_(0, order[: len(chances)], chances)


def _prompt(settings: GenerateConfig) -> str:
    try:
        if settings.prompt_file is None:
            return settings.prompt.encode().decode()
        with Path(settings.prompt_file).expanduser().open(encoding="utf-8-sig") as file:
            return file.read(MOST_CHARACTERS + 1)
    except UnicodeError:
        raise UserError(f"{settings.prompt_file or 'The prompt'} is not UTF-8 text: save it as UTF-8.") from None
    except OSError as error:
        raise UserError(f"prompt_file={settings.prompt_file} cannot be read ({error.strerror}): name a file.") from None
