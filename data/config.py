"""Settings of the data pipeline and of the curriculum. Hydra fills them, and they check themselves."""

from dataclasses import dataclass, field

from k3train.errors import UserError


@dataclass
class DataConfig:
    """Where the text comes from, and how it becomes a token store."""

    path: str | None = None
    """A file, folder or glob of raw documents, or a prepared store. Unset: the Python source on this machine."""
    tokenizer: str = "bytes"
    """How text becomes tokens."""
    cache: str | None = None
    """The folder for prepared stores. Unset: `k3train` in the user's cache directory."""
    held_out_tokens: int = 1 << 22
    """The most tokens that are kept out of training, for evaluation. Never more than 2% of the corpus."""
    text_column: str = "text"
    """The column or JSON key that holds a document's text."""
    id_column: str = "id"
    """The column that names a document. Where it is absent, the name is the file and line."""
    source_column: str = "source"
    """The column that names a document's source, for mixtures. Where it is absent, the source is the sub-folder."""
    encoding: str = "utf-8-sig"
    """The encoding of text and JSONL files. The default reads UTF-8 with or without a byte-order mark."""

    def __post_init__(self) -> None:
        if self.held_out_tokens < 0:
            raise UserError(f"held_out_tokens is {self.held_out_tokens}. Use 0 or more.")
        try:
            "".encode(self.encoding)
        except LookupError:
            raise UserError(f"encoding={self.encoding} is unknown. Use a name such as utf-16 or cp1252.") from None


@dataclass
class Share:
    """One part of a stage's mixture: the documents of some sources, within a range of lengths."""

    weight: float = 1.0
    """This part's share of the stage's tokens, relative to the other parts."""
    source: str = "*"
    """A source's name, or a pattern such as `books_*`."""
    longer_than: int = 0
    """Only documents of more positions than this: 0, a power of two from 1,024, or a stage's length."""
    up_to: int | None = None
    """Only documents of at most this many positions: a power of two from 1,024, or a stage's length."""

    def __post_init__(self) -> None:
        if not 0 < self.weight < float("inf"):
            raise UserError(f"A mixture gives source {self.source!r} the weight {self.weight}. Use a positive number.")


@dataclass
class Stage:
    """A stretch of training at one row length."""

    length: int
    """Positions in a row."""
    tokens: int
    """The stage's budget, rounded up to whole steps."""
    batch: int
    """Positions in a step: a multiple of `length`."""
    mixture: list[Share] = field(default_factory=list)
    """What the stage reads. Empty: every document, in proportion to its tokens."""
    upsample: float = 1.0
    """How many times more often the stage reads documents that would not fit the stage before it."""

    def __post_init__(self) -> None:
        for name in ("length", "tokens", "batch", "upsample"):
            if not 0 < getattr(self, name) < float("inf"):
                raise UserError(f"A stage's {name} is {getattr(self, name)}. Use a positive number.")
        if self.batch % self.length:
            raise UserError(
                f"A stage's batch ({self.batch} tokens) is not a multiple of its length ({self.length}). "
                f"Try batch={max(self.rows, 1) * self.length}."
            )

    @property
    def rows(self) -> int:
        """Rows in a step."""
        return self.batch // self.length

    @property
    def steps(self) -> int:
        return -(-self.tokens // self.batch)
