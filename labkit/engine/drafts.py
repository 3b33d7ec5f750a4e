"""Drafters: cheap guesses at a row's next tokens, which the target then checks in one pass."""

from collections.abc import Callable, Sequence
from numbers import Integral

import torch
import torch.nn.functional as F

from labkit.caches.store import Lane
from labkit.engine.options import Options
from labkit.engine.row import Row
from labkit.engine.sampling import Sampler, Spot, draw, randomness
from labkit.engine.scheduler import chunk
from labkit.errors import LabkitError
from labkit.passes.runner import Runner
from labkit.results.trace import SHARED_ROW


class Drafter:
    """Proposes nothing. Plain decoding is the check of an empty draft."""

    def propose(self, lengths: dict[Row, int]) -> None:
        """Fill each row's `draft` with at most that many tokens."""

    def prepare(self, lane_width: int) -> None:
        """A new wave begins."""

    def roll_back(self, row: Row) -> None:
        """The check is over, and `row.tokens` holds what survived."""

    def forget(self, row: Row) -> None:
        """The row has left."""


class FunctionDrafter(Drafter):
    """A learner's own: function(tokens so far, k) -> up to k ids."""

    def __init__(self, function: Callable[[list[int], int], Sequence[int]], vocabulary_size: int) -> None:
        self.function, self.vocabulary_size = function, vocabulary_size

    def propose(self, lengths: dict[Row, int]) -> None:
        for row, length in lengths.items():
            guess = self.function(row.tokens.copy(), length)
            guess = guess.tolist() if hasattr(guess, "tolist") else guess
            if not isinstance(guess, list | tuple) or not all(map(self._is_id, guess)):
                raise LabkitError(f"A draft function must return a list of the model's token ids, not {guess!r:.80}.")
            row.draft = [int(token) for token in guess[:length]]

    def _is_id(self, token: object) -> bool:
        return isinstance(token, Integral) and 0 <= int(token) < self.vocabulary_size


class Lookup(Drafter):
    """Find the row's last few tokens earlier in its own text, and guess that the same follows again."""

    NGRAMS = (6, 4, 3, 2)  # a longer match is a better guide; one token alone is hardly any

    def __init__(self) -> None:
        self.follows: dict[Row, dict[tuple[int, ...], int]] = {}  # n-gram -> where its latest continuation starts
        self.indexed: dict[Row, int] = {}

    def propose(self, lengths: dict[Row, int]) -> None:
        for row, length in lengths.items():
            tokens, follows = row.tokens, self.follows.setdefault(row, {})
            for end in range(self.indexed.get(row, 1), len(tokens)):
                follows.update((tuple(tokens[end - n : end]), end) for n in self.NGRAMS if n <= end)
            self.indexed[row] = len(tokens)
            start = next((follows[key] for n in self.NGRAMS if (key := tuple(tokens[-n:])) in follows), None)
            if start is not None:  # a match near the end is a loop, which goes round again
                row.draft = [tokens[start + i % (len(tokens) - start)] for i in range(length)]

    def forget(self, row: Row) -> None:
        self.follows.pop(row, None)
        self.indexed.pop(row, None)


class ModelDrafter(Drafter):
    """A smaller model, with a cache of its own that trails the rows."""

    def __init__(self, runner: Runner, sampler: Sampler, options: Options, target_vocabulary: int) -> None:
        self.runner, self.sampler, self.options = runner, sampler, options
        self.store, self.target_vocabulary = runner.store, target_vocabulary
        self.lanes: dict[Row, Lane] = {}
        self.prefix: Lane | None = None

    def prepare(self, lane_width: int) -> None:
        self.store.prepare(lane_width)

    def propose(self, lengths: dict[Row, int]) -> None:
        for row in lengths:
            if row not in self.lanes:
                self.lanes[row] = self._open(row)
        while rows := [row for row, length in lengths.items() if self._goes_on(row, length)]:
            self._step(rows)

    def roll_back(self, row: Row) -> None:
        if row in self.lanes:
            self.store.truncate(self.lanes[row], len(row.tokens) - 1)

    def forget(self, row: Row) -> None:
        if row in self.lanes:
            self.store.release(self.lanes.pop(row))

    def _goes_on(self, row: Row, length: int) -> bool:
        return len(row.draft) < length and not (row.draft and row.draft[-1] in row.eos_ids)

    def _open(self, row: Row) -> Lane:
        if not (length := self.runner.prefix_length):
            return self.store.open(row.index)
        if self.prefix is None:
            self.prefix, shared = self.store.open(SHARED_ROW), Row(SHARED_ROW, row.tokens[:length], length)
            while unfed := length - len(self.prefix):
                self._run([shared], [self.prefix], [chunk(unfed, self.options)])
        return self.store.fork(self.prefix, row.index)

    def _step(self, rows: list[Row]) -> None:
        lanes = [self.lanes[row] for row in rows]
        unfed = [len(row.tokens) + len(row.draft) - len(lane) for row, lane in zip(rows, lanes, strict=True)]
        self._run(rows, lanes, [chunk(count, self.options) for count in unfed])

    def _run(self, rows: list[Row], lanes: list[Lane], counts: list[int]) -> None:
        feeds, spots = [], []
        for row, lane, count in zip(rows, lanes, counts, strict=True):
            caught_up = not row.is_prefix and len(lane) + count == len(row.tokens) + len(row.draft)
            feeds.append(row.feed(count, lane, logits=int(caught_up)))
            spots += [Spot(row, len(row.draft))] * caught_up
        for spot, (token,) in zip(spots, self.runner.run(feeds, lanes, lambda x: self._guess(spots, x)), strict=True):
            spot.row.draft.append(int(token))

    def _guess(self, spots: list[Spot], logits: torch.Tensor) -> torch.Tensor:
        # Two models with one tokenizer can still round their tables up to different sizes.
        logits = F.pad(logits.float(), (0, self.target_vocabulary - logits.shape[-1]), value=-torch.inf)
        scores = self.sampler.process(spots, logits)
        tokens = scores.max(-1).indices
        for i, spot in enumerate(spots):
            if spot.row.temperature:
                # NaN if the processors allow only tokens that the draft lacks; then any guess will do.
                probs = self.sampler.probabilities(spot, scores[i]).nan_to_num(1 / len(scores[i]))
                spot.row.draft_probs.append(probs)
                tokens[i] = draw(probs, randomness(spot, "draft", probs.device))
        return tokens[:, None]
