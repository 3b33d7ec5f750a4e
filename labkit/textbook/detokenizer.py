"""The detokenizer: a row's text as it grows, and its stop strings.

Each token costs the same, however long the text is.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

UNFINISHED = "\ufffd"  # what a tokenizer shows for the first bytes of a character
PATIENCE = 12  # tokens; bytes that have made no character by then never will


@dataclass
class Detokenizer:
    tokenizer: Any = None
    special_ids: frozenset[int] = frozenset()
    stops: Sequence[str] = ()
    text: str = ""  # what is certain to stay
    stopped: bool = False
    # Characters that may yet turn out to begin a stop, each with whether it is shown. Special
    # tokens are not shown, but can be stops.
    held: list[tuple[str, bool]] = field(default_factory=list)
    # A token's text depends on its neighbours, so the last few are decoded together.
    recent: list[int] = field(default_factory=list)
    context: int = 0  # how many of those are only there as neighbours
    taken: int = 0  # how many of their characters have been read

    def follow(self, prompt: list[int]) -> None:
        """Start after `prompt`: without it, SentencePiece would drop the reply's first space."""
        ordinary = [token for token in prompt[-2 * PATIENCE :] if token not in self.special_ids]
        tails = (ordinary[-length:] for length in range(1, PATIENCE))
        self._restart(next((tail for tail in tails if UNFINISHED not in self._decode(tail)), []))

    @property
    def so_far(self) -> str:
        """With the characters that are held back."""
        return self.text + "".join(character for character, shown in self.held if shown)

    def add(self, token: int) -> None:
        if self.tokenizer is None:
            return
        if token in self.special_ids:
            self.held += [(character, False) for character in self._decode([token])]
        else:
            self.held += [(character, True) for character in self._read(token)]
        tail = "".join(character for character, _ in self.held)
        if matches := [tail.index(stop) for stop in self.stops if stop in tail]:
            self._release(min(matches))
            self.held, self.stopped = [], True
        else:
            beginnings = (
                i for i in range(len(tail)) if any(stop.startswith(tail[i:]) for stop in self.stops)
            )
            self._release(next(beginnings, len(tail)))

    def finish(self) -> None:
        if not self.stopped:
            self._release(len(self.held))
            self.text += self._decode(self.recent)[self.taken :]
            self._restart([])

    def copy(self) -> "Detokenizer":
        return replace(self, held=self.held.copy(), recent=self.recent.copy())

    def _read(self, token: int) -> str:
        """The characters that `token` completes."""
        self.recent.append(token)
        decoded = self._decode(self.recent)
        waiting = decoded.endswith(UNFINISHED) and len(self.recent) - self.context < PATIENCE
        new = (decoded.rstrip(UNFINISHED) if waiting else decoded)[self.taken :]
        self.taken += len(new)
        if not waiting:
            self._restart(self.recent[self.context :] if new else self.recent[-PATIENCE:])
        return new

    def _restart(self, context: list[int]) -> None:
        self.recent, self.context, self.taken = context, len(context), len(self._decode(context))

    def _release(self, count: int) -> None:
        self.text += "".join(character for character, shown in self.held[:count] if shown)
        del self.held[:count]

    def _decode(self, ids: list[int]) -> str:
        if not ids or not self.tokenizer:
            return ""
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
