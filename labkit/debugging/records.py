"""What is kept of each pass. It grows with the tokens fed: texts share one tree, and masks are compressed."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from labkit.textbook.passes import Pass
from labkit.textbook.row import Feed


class TextNode(Sequence[int]):
    """A text is its last token, after a shorter text. Equal texts are one object."""

    __slots__ = ("child", "length", "others", "parent", "token")

    def __init__(self, parent: "TextNode | None" = None, token: int = -1) -> None:
        self.parent: TextNode = self if parent is None else parent
        self.token = token
        self.length: int = 0 if parent is None else parent.length + 1
        self.child: TextNode | None = None  # most texts have one continuation, and a dict is large
        self.others: dict[int, TextNode] | None = None

    def find(self, token: int) -> "TextNode | None":
        if self.child is not None and self.child.token == token:
            return self.child
        return self.others.get(token) if self.others else None

    def lookup(self, tokens: Iterable[int]) -> "TextNode | None":
        text: TextNode | None = self
        for token in tokens:
            if text is None:
                break
            text = text.find(token)
        return text

    def then(self, tokens: Iterable[int]) -> "TextNode":
        text = self
        for token in tokens:
            if (longer := text.find(token)) is None:
                longer = TextNode(text, token)
                if text.child is None:
                    text.child = longer
                else:
                    text.others = text.others or {}
                    text.others[token] = longer
            text = longer
        return text

    def first(self, length: int) -> "TextNode":
        text = self
        while text.length > max(length, 0):
            text = text.parent
        return text

    def since(self, start: int) -> "list[TextNode]":
        """The texts that end on each of its tokens from `start` on."""
        texts, text = [], self
        while text.length > max(start, 0):
            texts.append(text)
            text = text.parent
        return texts[::-1]

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Any:
        return iter(self[:])

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            start, stop, _ = index.indices(self.length)
            return [text.token for text in self.first(stop).since(start)]
        return self.first(range(self.length)[index] + 1).token


class Predictions(NamedTuple):
    """The likeliest next tokens after some of a record's tokens."""

    lengths: Sequence[int]  # of the text at each
    tokens: np.ndarray  # [places, TOP]
    logprobs: np.ndarray


class Suspicion(NamedTuple):
    name: str
    details: dict[str, Any]
    certain: bool = True  # otherwise it is dropped when the logits are right
    in_logits: bool = True  # otherwise the pass computes its text rightly, and that text is the wrong one


@dataclass(slots=True, eq=False, repr=False)
class Record(Feed):
    """A feed that was overheard. `row` stays with a text; `place` is where it stood in this batch."""

    text: TextNode = field(default_factory=TextNode)
    number: int = 0  # of its pass
    place: int = 0
    before: "Record | None" = None  # the record that it continues
    source: "Record | None" = None  # the record whose cache it got: the same, unless that is another batch's
    batch: int = 0  # the pass in which its row began
    steps: int = 0  # how often its row has been fed a token that the loop chose
    rank: int | None = None  # of its first new token, among the predictions before it; TOP if it is not among them
    finished: bool = False  # its row has been fed an EOS, or is fed pads
    is_filler: bool = False  # only the pads say so
    drafted: bool = False  # its tokens after the first are known to be guesses
    repeated: int = 0  # fed tokens that had been computed before
    opaque: str = ""  # why it cannot be compared with its text alone
    edition: int = 0  # of the model
    predictions: Predictions | None = None
    at_the_pad: Predictions | None = None  # of the last column, if that is a pad
    favourites: Sequence[int] = ()  # the likeliest token after each fed column, pads included, or UNKNOWN
    suspicions: tuple[Suspicion, ...] = ()
    drift: float | None = None  # from its text alone, if it was compared
    difference: tuple[int, int] | None = None  # if that is more than rounding: its next token, and the one alone
    # For the picture.
    foreign: dict[int, tuple[int, str]] | None = None
    inputs: bytes = b""
    cut_out: bool = False

    def top(self, length: int) -> list[int]:
        """What it predicted after the first `length` tokens of its text, likeliest first."""
        if self.predictions is None or length not in self.predictions.lengths:
            return []
        return self.predictions.tokens[self.predictions.lengths.index(length)].tolist()

    def best(self, length: int) -> int | None:
        return next(iter(self.top(length)), None)

    @property
    def chosen(self) -> int:
        """Its first new token."""
        return self.text[self.continued]

    @property
    def continued(self) -> int:
        """The length of the text that it continues. Without a cache, that is fed again."""
        return self.start or self.end - 1

    def has(self, *names: str) -> bool:
        return any(suspicion.name in names for suspicion in self.suspicions)

    def prompts(self) -> "list[Record]":
        """The records that fed its row's prompt, the last first."""
        records: list[Record] = []
        record: Record | None = self
        while record is not None:
            records += [] if record.steps else [record]
            record = record.before
        return records

    def role(self, index: int) -> str:
        if self.wasted and index == self.end - 1:
            return "wasted"
        if index < self.prompt_length:
            return "prompt"
        if self.start and index > self.start:
            return "draft" if self.drafted else "prompt"
        return "generated"

    def __repr__(self) -> str:
        return f"Record(row={self.row}, start={self.start}, count={self.count})"


class RecordedInputs(NamedTuple):
    """A record's part of the model's inputs."""

    mask: np.ndarray  # [columns], as it was given
    held: np.ndarray  # [columns]: the same, unless it was given too short
    real: np.ndarray  # [fed]
    others: np.ndarray  # [fed]: the ids that are not the record's own
    positions: np.ndarray  # [fed]
    full_mask: np.ndarray  # the bits of a full mask [fed, columns]; empty if there was none

    def packed(self) -> bytes:
        """Differences between neighbours are nearly all the same, so thousands of columns take tens of bytes."""
        numbers = np.concatenate([[len(part) for part in self], *self]).astype(np.int64)
        return zlib.compress(np.diff(numbers, prepend=0).astype(np.int32).tobytes())

    @staticmethod
    def of(record: Record) -> "RecordedInputs":
        numbers = np.frombuffer(zlib.decompress(record.inputs), dtype=np.int32).cumsum()
        return RecordedInputs(*np.split(numbers[6:], numbers[:5].cumsum()))

    def ids(self, record: Record) -> list[int]:
        ids = self.others.copy()
        ids[self.real != 0] = record.text[record.start :]
        return ids.tolist()


@dataclass(slots=True, eq=False, repr=False)
class SeenPass(Pass):
    """A pass whose tensors were read off the call, and not planned."""

    records: list[Record] = field(default_factory=list)  # the same as its feeds
    shape: tuple[int, int] = (0, 0)  # of input_ids
    mask_width: int | None = None  # of a 2D mask
    cache_id: int = 0
    static_slots: int = 0
    rounding: float = 0.0
    scale: float = 0.0  # of its largest logit
    headless: bool = False
    by_generate: bool = False  # transformers chose its tokens, so no guess is made from them
    takes_positions: bool = True

    @property
    def width(self) -> int:
        return self.shape[1]

    @property
    def tokens_computed(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def pad_tokens(self) -> int:
        return max(self.tokens_computed - sum(record.count for record in self.records), 0) if self.records else 0

    @property
    def kind(self) -> str:
        if not self.records:
            return "not followed"
        if any(record.drafted for record in self.records):
            return "check"
        stepping = [record.steps > 0 for record in self.records]
        return "decode" if all(stepping) else "mixed" if any(stepping) else "prefill"

    @property
    def input_ids(self) -> list[list[int]]:
        return self.lay_out([RecordedInputs.of(record).ids(record) for record in self.records], self.pad_id)

    @property
    def position_ids(self) -> list[list[int]]:
        return self.lay_out([RecordedInputs.of(record).positions.tolist() for record in self.records], 0)

    @property
    def attention_mask(self) -> list[list[int]]:
        return [RecordedInputs.of(record).mask[: self.mask_width].tolist() for record in self.records]


Foreign = dict[int, tuple[int, str]]


class Origin(NamedTuple):
    text: TextNode  # what the fed tokens should continue
    before: Record | None = None
    foreign: Foreign | None = None
    missing: int = 0  # tokens of the text that it should see and does not
    opaque: str = ""
    changed: bool = False  # some of its keys are not as they were written
