"""A row is one prompt and what has been generated for it.

The first few of its tokens have keys and values in the cache. A pass feeds some of the rest, and a
`Feed` says which:

    tokens   The capital of France is Paris
             |------- cached --------|unfed|

The newest token has been chosen but not fed. Feeding it gives the logits from which the next one is
chosen.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from labkit.textbook.caches.store import SHARED_ROW, SlotTable
from labkit.textbook.detokenizer import Detokenizer

# (history [1, length], scores [1, vocabulary]) -> scores, as in transformers
Processor = Callable[..., torch.Tensor]


class Choice(NamedTuple):
    token: int
    logprob: float


@dataclass(slots=True, eq=False)
class Feed:
    """One row's part in one pass: `count` of its tokens, from `start` on."""

    row: int  # the number of its prompt
    history: list[int]  # the row's own list; it only ever grows, so every pass can refer to it
    known: int  # how long that list was at this pass
    start: int  # the tokens before this one come from the cache
    count: int
    logits: int = 0  # how many of the last fed tokens need a prediction
    draft: Sequence[int] = ()  # unchecked tokens that follow the known ones
    prompt_length: int = 0
    shared: int = 0  # how many of the first tokens belong to a shared prefix
    wasted: bool = False  # the row had already finished
    positions: Sequence[int] = ()  # of the fed tokens; a lesson's mistake may change them
    pads: range = range(0)  # the key columns that hold none of this row's tokens
    hidden: range = range(0)  # the key columns that the 2D mask sets to 0
    gained: int = 0  # tokens that the row got from this pass
    accepted: int = 0  # how many of those were drafted

    def __post_init__(self) -> None:
        self.positions = self.positions or range(self.start, self.start + self.count)

    @property
    def end(self) -> int:
        return self.start + self.count

    @property
    def prefills(self) -> bool:
        """Its prompt; or after a preemption, its whole text."""
        return self.known <= self.prompt_length or not self.logits

    def tokens(self, first: int = 0) -> list[int]:
        """The ids from `first` to the last one fed."""
        known = self.history[first : min(self.known, self.end)]
        drafted = self.draft[max(first - self.known, 0) : max(self.end - self.known, 0)]
        return [*known, *drafted]

    def role(self, index: int) -> str:
        if self.wasted and index >= self.start:
            return "wasted"
        if index < self.shared:
            return "shared"
        if index < self.prompt_length:
            return "prompt"
        return "generated" if index < self.known else "draft"


@dataclass(slots=True, eq=False)
class Row:
    index: int  # which prompt; SHARED_ROW for a prefix, which is a row that generates nothing
    tokens: list[int]  # the prompt, then what was generated
    prompt_length: int

    # What the caller asked for. It stays with the row in any batch.
    limit: int = 0  # of new tokens
    eos_ids: Sequence[int] = ()
    stop_when: Callable[[list[int], str], bool] | None = None
    processors: Sequence[Processor] = ()
    temperature: float = 0.0
    seed: str = ""
    arrival: float = 0.0  # seconds after the start of the run
    source_length: int = 0  # of what an encoder reads for it

    # What was planned for it before the run.
    size: int = 0  # the tokens that it counts for in the token budget
    reserved: range = range(0)  # the positions for which a static cache sets slots aside
    parent: "Row | None" = None  # the prefix whose keys and values it starts from
    shared: int = 0  # how many tokens that saves it

    # How far it has come.
    slot_table: SlotTable = field(default_factory=lambda: SlotTable(SHARED_ROW))
    output: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    detokenizer: Detokenizer = field(default_factory=Detokenizer)
    finish_reason: str | None = None
    was_preempted: bool = False
    score: float = 0.0  # of a beam

    # The guesses for its next pass.
    draft_length: int = 0  # at most this many
    draft: list[int] = field(default_factory=list)
    draft_probs: list[torch.Tensor] = field(default_factory=list)  # each [vocabulary]

    @property
    def is_prefix(self) -> bool:
        return self.index == SHARED_ROW

    @property
    def decoding(self) -> bool:
        """Whether its prefill is over."""
        return bool(self.output) and not self.recomputing

    @property
    def recomputing(self) -> bool:
        """A preempted row first gets back to where it was: all cached but its newest token."""
        return (
            self.was_preempted
            and self.slot_table.cached < len(self.tokens) - 1
            and bool(self.output)
        )

    @property
    def to_feed(self) -> int:
        """How many of its tokens must be in the cache before the next one can be chosen."""
        if self.finish_reason or self.recomputing:
            return len(self.tokens) - 1
        return len(self.tokens)

    @property
    def unfed(self) -> int:
        missing = self.to_feed - self.slot_table.cached
        # A finished row that has to stay in its batch idles by repeating its last pass.
        return max(missing, 1) if self.finish_reason else missing

    @property
    def slots_needed(self) -> int:
        """At its longest. The last token is never fed, so it needs no slot."""
        return self.prompt_length + max(self.limit - 1, 0)

    def next_feed(self, count: int) -> Feed:
        """Its next `count` unfed tokens, and then its draft."""
        unfed = self.unfed
        # A chunk in the middle of a prompt would predict a token that we know already.
        reaches_the_end = count == unfed and not (self.is_prefix or self.recomputing)
        logits = 1 + len(self.draft) if reaches_the_end else 0
        return self.feed(self.to_feed - unfed, count + len(self.draft), logits)

    def feed(self, start: int, count: int, logits: int) -> Feed:
        return Feed(
            row=self.index,
            history=self.tokens,
            known=len(self.tokens),
            start=start,
            count=count,
            logits=logits,
            draft=tuple(self.draft),
            prompt_length=self.prompt_length,
            shared=self.shared,
            wasted=self.finish_reason is not None,
        )

    def append(self, choice: Choice) -> None:
        """Take one more token, and see whether it ends the row."""
        self.logprobs.append(choice.logprob)
        self.tokens.append(choice.token)
        self.output.append(choice.token)
        self.detokenizer.add(choice.token)
        if choice.token in self.eos_ids:
            self.finish("eos")
        elif (
            self.detokenizer.stopped
            or self.stop_when
            and self.stop_when(self.output.copy(), self.detokenizer.so_far)
        ):
            self.finish("stop")
        elif len(self.output) == self.limit:
            self.finish("length")

    def finish(self, reason: str) -> None:
        self.finish_reason = reason
        self.detokenizer.finish()


class SamplePoint(NamedTuple):
    """A place where a token is chosen: after a row's tokens and `drafted` of its guesses."""

    row: Row
    drafted: int

    @property
    def history(self) -> list[int]:
        return self.row.tokens + self.row.draft[: self.drafted]

    @property
    def guess(self) -> int | None:
        """The drafted token that is checked here. After the last one, there is none."""
        return self.row.draft[self.drafted] if self.drafted < len(self.row.draft) else None
