"""Settings of the data pipeline and of the curriculum. Hydra fills them, and they check themselves."""

import re
from dataclasses import dataclass, field

from k3train.errors import UserError, require, require_choice, require_within

FILTERS = ("binary", "encoded", "log", "looping", "low_quality", "truncated")
TASKS = ("needles", "chains", "sums", "reorder", "recall")
SHORTEST_TASK = 128
MEDIA_COLUMNS = ("image", "images", "image_path", "jpg", "png", "webp", "video", "videos", "video_path", "mp4")
MEDIA_FILTERS = ("perceptual_duplicate", "static_video")
MOST_PIXELS = 175_000_000
SECRET_IN_URI = re.compile(r"[\w+]+://([^/@:]*:[^@]*@|.*[?&]sig=)")
"""A password, or an Azure signature."""


@dataclass
class MediaConfig:
    """How images and video enter the store."""

    rendered: bool = False
    """With no `path`: draw the built-in corpus into images and clips, each followed by the text that it shows."""
    columns: list[str] = field(default_factory=lambda: list(MEDIA_COLUMNS))
    """The columns or JSON keys that hold images and videos, as bytes or paths. `[]` reads the text alone."""
    root: str | None = None
    """The folder that paths start from and must stay inside. Unset: the input's folder."""
    max_patches: int = 1 << 16
    """A larger image is shrunk to about this many patches of 14 x 14 pixels, which take a quarter as many positions."""
    fps: float = 8.0
    """The frames taken from each second of a video. Four make a clip."""
    max_pixels: int = MOST_PIXELS
    """An image or frame of more pixels is refused from its header."""
    max_frames: int = 1 << 20
    """A video of more frames is refused: from its header, if that says how long it is."""
    filters: list[str] = field(default_factory=lambda: list(MEDIA_FILTERS))
    """What to remove besides media that cannot be read. `[]` keeps copies of pictures and video that stands still."""

    def __post_init__(self) -> None:
        require_within("media.max_patches", self.max_patches, 16, 1 << 16)
        require_within("media.fps", self.fps, 0.001, 1000)
        require_within("media.max_pixels", self.max_pixels, 1, MOST_PIXELS)
        require_within("media.max_frames", self.max_frames, 1, 1 << 31)
        for name in self.filters:
            require_choice("media.filters", name, *MEDIA_FILTERS)


@dataclass
class DataConfig:
    """Where the text comes from, and how it becomes a token store."""

    path: str | None = None
    """A file, folder, glob or URI of raw documents, or a prepared store. Unset: the Python source on this machine."""
    tokenizer: str = "bytes"
    """`bytes`; `bpe:SIZE` to train one; or a tokenizer.json or K3's tiktoken.model, by path, folder or hub name."""
    end_of_text: int | None = None
    """The id that separates documents. Unset: the tokeniser's own."""
    cache: str | None = None
    """The folder for prepared stores. Unset: `k3train` in the user's cache directory."""

    held_out_tokens: int = 1 << 22
    """The most tokens that are kept out of training, for evaluation. Never more than 2% of the corpus."""
    held_out_path: str | None = None
    """Documents to hold out instead. Training documents that copy or contain them are dropped."""

    format: str = "auto"
    """`auto` goes by file name. Or `jsonl`, `text` (a document per file), `repositories` (one per sub-folder)."""
    text_column: str = "text"
    """The column or JSON key that holds a document's text."""
    id_column: str = "id"
    """The column that names a document. Where it is absent, the name is the file and line."""
    source_column: str = "source"
    """The column that names a document's source, for mixtures. Where it is absent, the sub-folder or file does."""
    encoding: str | None = None
    """The encoding of text and JSONL files. Unset: UTF-8, or what a byte-order mark says."""
    token_dtype: str | None = None
    """`uint16` or `uint32`, for .npy token files with no header. Unset: the smaller that holds the vocabulary."""

    filters: list[str] = field(default_factory=lambda: list(FILTERS))
    """The kinds of junk to drop or cut out. `[]` keeps everything."""
    scorer: str | None = None
    """Your own filter, as `module:function`. It takes a list of texts and returns a score for each."""
    min_score: float = 0.5
    """Documents that `scorer` puts below this are dropped."""
    max_removed: float = 0.5
    """Preparation stops if filters remove more than this share of a source's bytes, or more of a file is unreadable."""
    deduplicate: bool = True
    """Whether to drop exact and near copies of earlier documents."""
    similarity: float = 0.75
    """The Jaccard similarity from which two documents are near copies. 1 drops exact copies only."""

    media: MediaConfig = field(default_factory=MediaConfig)
    """Images and video."""

    workers: int | None = None
    """Local processes that prepare the store. Unset: one per core, and fewer for a small corpus."""
    ray: str | None = None
    """The address of a Ray cluster to prepare on instead. Its machines must see the same input and output paths."""

    def __post_init__(self) -> None:
        require(self.held_out_tokens >= 0, f"held_out_tokens={self.held_out_tokens} is too small: use 0 or more.")
        require(self.workers is None or self.workers > 0, f"workers={self.workers} is too small: use 1 or more.")
        require_within("max_removed", self.max_removed, 0, 1)
        require_within("similarity", self.similarity, 0.7, 1)
        require(self.path != "", "The data path is empty: give a file or a folder of documents.")
        require(
            not any(
                SECRET_IN_URI.match(location or "") for location in (self.path, self.held_out_path, self.media.root)
            ),
            "The data URI holds a password or signature, which would be saved with the run: give credentials in the "
            "environment instead, as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY for S3.",
        )
        require_choice("format", self.format, "auto", "jsonl", "text", "repositories")
        require_choice("token_dtype", self.token_dtype or "uint16", "uint16", "uint32")
        for name in self.filters:
            require_choice("filters", name, *FILTERS)
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise UserError(f"encoding={self.encoding} is not known: use a name such as cp1252.") from None


@dataclass
class PrepareConfig(DataConfig):
    """The settings of launch/prepare.py."""

    input: str | None = None
    """Another name for `path`."""
    output: str = "???"
    """The folder for the store."""
    overwrite: bool = False
    """Whether to replace a store in `output` that was made from other input or settings."""

    def __post_init__(self) -> None:
        self.path = self.path if self.input is None else self.input
        require(self.path is not None, "input has no value: add input= with a file, folder, glob or URI of documents.")
        super().__post_init__()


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
    synthetic: float = 0.0
    """The share of rows that are synthetic long-range tasks. The mixture fills the rest."""
    tasks: list[str] = field(default_factory=lambda: ["needles", "chains", "sums", "reorder"])
    """The kinds of synthetic task, taken in turn. There is also `recall`, which a small model learns soonest."""
    quantised: bool = False
    """Train the routed experts as MXFP4 weights on MXFP8 inputs, so that an MXFP4 export loses nothing."""

    def __post_init__(self) -> None:
        for name in ("length", "tokens", "batch", "upsample"):
            if not 0 < getattr(self, name) < float("inf"):
                raise UserError(f"A stage's {name} is {getattr(self, name)}. Use a positive number.")
        require_within("A stage's synthetic", self.synthetic, 0, 1)
        require(
            not self.synthetic or self.length >= SHORTEST_TASK,
            f"Synthetic tasks do not fit a stage of length {self.length}: use {SHORTEST_TASK} or more, or synthetic=0.",
        )
        for task in self.tasks or [""]:
            require_choice("tasks", task, *TASKS)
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
