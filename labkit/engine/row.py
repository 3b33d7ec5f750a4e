"""A row has tokens, and the first `cached` of them have keys and values. A pass feeds some of the rest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch

from labkit.caches.store import Lane
from labkit.engine.text import Text
from labkit.results.trace import SHARED_ROW, Feed


@dataclass(eq=False)
class Row:
    index: int  # which prompt; SHARED_ROW for a prefix, which is a row that generates nothing
    tokens: list[int]  # the prompt, then what was generated
    prompt_length: int
    # Its own settings
    limit: int = 0
    eos_ids: Sequence[int] = ()
    stop_when: Callable[[list[int], str], bool] | None = None
    temperature: float = 0.0
    seed: str = ""
    arrival: float = 0.0
    source_length: int = 0  # states of its encoded input
    # Its place in the cache
    lane: Lane = field(default_factory=lambda: Lane(SHARED_ROW))
    opened: bool = False
    parent: "Row | None" = None  # the prefix whose cache it forks
    children: int = 0  # rows that have yet to fork this one
    # Its progress
    text: Text = field(default_factory=lambda: Text(None, frozenset()))
    output: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish_reason: str | None = None
    draft: list[int] = field(default_factory=list)  # proposed for the coming pass
    draft_probs: list[torch.Tensor] = field(default_factory=list)  # what each was sampled from: [vocabulary]
    score: float = 0.0  # of a beam

    @property
    def is_prefix(self) -> bool:
        return self.index == SHARED_ROW

    @property
    def shared(self) -> int:
        return len(self.tokens) if self.is_prefix else len(self.parent.tokens) if self.parent else 0

    @property
    def unfed(self) -> int:
        return self.to_feed - len(self.lane)

    @property
    def to_feed(self) -> int:
        """A finished row that stays in the batch repeats its last pass, so it never outgrows its lane."""
        return len(self.tokens) - (self.finish_reason is not None)

    @property
    def decoding(self) -> bool:
        return bool(self.output)

    @property
    def slots_needed(self) -> int:
        """The last token is never fed, so it needs no slot."""
        return self.prompt_length + max(self.limit - 1, 0)

    def feed(self, count: int, lane: Lane | None = None, logits: int | None = None) -> Feed:
        """The next `count` of its tokens and drafts. Only the last known token and the drafts need logits."""
        start = len(self.lane if lane is None else lane)
        if logits is None:
            logits = 0 if self.is_prefix else max(start + count - self.to_feed + 1, 0)
        return Feed(
            self.index,
            self.tokens,
            len(self.tokens),
            start,
            count,
            logits,
            tuple(self.draft),
            self.prompt_length,
            self.shared,
            wasted=self.finish_reason is not None,
        )

    def append(self, token: int, logprob: float) -> None:
        self.tokens.append(token)
        self.output.append(token)
        self.logprobs.append(logprob)
        self.text.add(token)
        if token in self.eos_ids:
            self.finish("eos")
        elif self.text.stopped or (self.stop_when and self.stop_when(self.output.copy(), self._text_so_far())):
            self.finish("stop")
        elif len(self.output) == self.limit:
            self.finish("length")

    def finish(self, reason: str) -> None:
        self.finish_reason = reason
        self.text.finish()

    def branch(self) -> "Row":
        """A copy that can go its own way."""
        lists = {name: getattr(self, name).copy() for name in ("tokens", "output", "logprobs")}
        return replace(self, text=self.text.copy(), **lists)

    def _text_so_far(self) -> str:
        return self.text.text + "".join(character for character, shown in self.text.held if shown)
