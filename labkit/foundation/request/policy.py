"""The scheduler that asks a user's policy at every step, refuses what is impossible, and does the rest."""

import heapq
from collections.abc import Callable, Collection, Iterable, Mapping
from numbers import Integral
from typing import Any

from labkit.errors import LabkitError
from labkit.foundation.request.memory import Sizes
from labkit.textbook.admission import Request
from labkit.textbook.caches.paged import PagedStore
from labkit.textbook.policy import Decision, LiveRequest, Server
from labkit.textbook.preemption import PreemptingScheduler
from labkit.textbook.prefix_tree import prefixes_of
from labkit.textbook.row import Row

LONGEST_IDLE = 5.0  # seconds without a pass, once no request is still to arrive
MOST_SETBACKS = 100  # steps with a preemption, while no row gets a token


class PolicyScheduler(PreemptingScheduler):
    def __init__(
        self, *parts: Any, policy: Callable[[Server], Any], request_of: Callable[[Row], Request], sizes: Sizes
    ) -> None:
        super().__init__(*parts)
        self.policy, self.request_of, self.shares = policy, request_of, sizes.shares
        self.block_size = self.store.block_size if isinstance(self.store, PagedStore) else 1
        self.prompt_tokens: int | dict[Row, int] | None = None
        self.held: set[Row] = set()  # the prefixes of the running rows
        self.queued: dict[Row, LiveRequest] = {}  # a waiting row looks the same until those change
        self.idle_since: float | None = None
        self.progress, self.setbacks = (0, 0), 0

    def admit(self) -> list[Row]:
        self.receive()
        server = self.server()
        shown = [*server.waiting, *server.running]  # the policy may change those lists
        decision = self.policy(server)
        if not isinstance(decision, Decision):
            raise LabkitError(f"A policy must return a labkit.Decision, not {decision!r:.80}.")
        leaving = _chosen("preempt", decision.preempt, self.running, "running")
        entering = _chosen("admit", decision.admit, [entry[-1] for entry in self.waiting], "waiting")
        rows = [row for row in self.running if row not in leaving] + entering
        if entering:
            self.check_fit(rows, entering)
        self.prompt_tokens = _prompt_tokens(decision.prompt_tokens, rows, shown)
        preemptions = self.preemptions
        for row in leaving:
            self.preempt(row)
        if entering:
            self.let_in(entering)
        self.check_progress(shown, self.preemptions > preemptions)
        return self.unblock()

    def server(self) -> Server:
        if (held := _prefixes(self.running)) != self.held:
            self.held, self.queued = held, {}
        waiting = [entry[-1] for entry in sorted(self.waiting)]
        self.queued = {row: self.queued.get(row) or self.view(row, is_waiting=True) for row in waiting}
        running = [self.view(row, is_waiting=False) for row in self.running]
        free = self.store.limit - sum(request.slots for request in running) - sum(map(self.slots, held))
        return Server(self.clock.now(), list(self.queued.values()), running, free, self.config.max_rows - len(running))

    def view(self, row: Row, is_waiting: bool) -> LiveRequest:
        slots, cached, prefixes = self.slots(row), row.slot_table.cached, list(prefixes_of(row))
        if is_waiting:
            missing = sum(self.slots(prefix) for prefix in prefixes if prefix not in self.held)
            slots = int(min(slots + missing, self.store.limit))  # the plan has checked that any row fits alone
            cached = max((len(prefix.tokens) for prefix in prefixes if prefix in self.held), default=0)
        elif row in self.blocked:
            cached = max(prefix.slot_table.cached for prefix in prefixes)
        unfed = 0 if row.decoding and not is_waiting else row.to_feed - cached
        return LiveRequest(**vars(self.request_of(row)), generated=len(row.output), unfed=unfed, slots=slots)

    def slots(self, row: Row) -> int:
        """For its known tokens and its next one, but for the whole blocks of its prefix."""
        inherited = len(row.parent.tokens) if row.parent else 0
        length = len(row.tokens) if row.is_prefix else min(len(row.tokens) + 1, row.slots_needed)
        own = length - inherited + inherited % self.block_size
        own += -own % self.block_size
        # A layer that frees what has left its window holds little more than that, and a chunk during a prefill.
        beyond = self.block_size + min(row.unfed, self.config.chunk_size or row.unfed)
        return round(sum(share * min(own, window + beyond if window else own) for window, share in self.shares.items()))

    def check_fit(self, rows: list[Row], entering: list[Row]) -> None:
        admits = f"The policy admits request {', '.join(str(row.index) for row in entering):.80}"
        if len(rows) > self.config.max_rows:
            raise LabkitError(
                f"{admits}, so {len(rows)} rows would run, past max_rows={self.config.max_rows}. "
                "Admit at most server.free_rows."
            )
        needed = sum(map(self.slots, [*rows, *_prefixes(rows)]))
        if needed > self.store.limit and len(rows) > 1:
            raise LabkitError(
                f"{admits}, so the cache would need {needed:,} slots, and it has {self.store.limit:,}. "
                "Keep the sum of their slots within server.free_slots."
            )

    def let_in(self, rows: list[Row]) -> None:
        self.take_stock()
        self.waiting[:] = [entry for entry in self.waiting if entry[-1] not in rows]
        heapq.heapify(self.waiting)
        for row in rows:
            del self.queued[row]
            self.open_tables(row)

    def prefill(self, rows: list[Row]) -> dict[Row, int]:
        """A request's tokens go to its shared prefix until that is computed."""
        if self.prompt_tokens is None:
            return super().prefill(rows)
        counts: dict[Row, int] = {}
        for row in self.running:
            if due := next((each for each in (row, *prefixes_of(row)) if each in rows), None):
                if isinstance(self.prompt_tokens, dict):
                    allowed = self.prompt_tokens.get(row, 0)
                else:
                    allowed = self.prompt_tokens - sum(counts.values())
                if allowed and due not in counts:
                    counts[due] = min(allowed, due.unfed)
        return counts

    def next_pass(self) -> dict[Row, int]:
        if counts := super().next_pass():
            self.idle_since = None
        else:
            self.idle()
        return counts

    def idle(self) -> None:
        """A policy may be waiting for the clock or for more requests, so ask it again: soon, and then less often."""
        now = self.clock.now()
        self.idle_since = now if self.idle_since is None else self.idle_since
        idled = now - self.idle_since
        if idled > LONGEST_IDLE and not self.arriving:
            raise LabkitError(
                f"The policy makes no progress: for {LONGEST_IDLE:g} s it has run nothing, with {len(self.waiting)} "
                f"waiting and {len(self.running)} admitted. Admit a request, and feed its prompt tokens."
            )
        moment = now + max(1e-3, idled / 10)
        if self.arriving and self.arriving[0].arrival <= moment:
            moment, self.idle_since = self.arriving[0].arrival, None
        self.clock.wait_until(moment)

    def check_progress(self, shown: list[LiveRequest], has_preempted: bool) -> None:
        progress = len(self.gone), sum(request.generated for request in shown)
        self.setbacks = has_preempted + (self.setbacks if progress == self.progress else 0)
        self.progress = progress
        if self.setbacks > MOST_SETBACKS:
            raise LabkitError(
                f"The policy makes no progress: it has preempted {MOST_SETBACKS} times while no request got a token. "
                "Let a request finish its prefill."
            )


def _prefixes(rows: list[Row]) -> set[Row]:
    return {prefix for row in rows for prefix in prefixes_of(row)}


def _chosen(field: str, requests: Any, among: Iterable[Row], state: str) -> list[Row]:
    requests = list(requests) if isinstance(requests, Iterable) else [None]
    if not all(isinstance(request, LiveRequest) for request in requests):
        raise LabkitError(f"A decision's {field} must hold requests from server.waiting or server.running.")
    rows, chosen = {row.index: row for row in among}, list[Row]()
    for request in requests:
        if request.index not in rows:
            why = "twice" if request.index in (row.index for row in chosen) else f"which is not {state}"
            raise LabkitError(f"The policy's {field} names request {request.index}, {why}.")
        chosen.append(rows.pop(request.index))
    return chosen


def _prompt_tokens(given: Any, rows: Collection[Row], shown: list[LiveRequest]) -> int | dict[Row, int] | None:
    def count(value: Any) -> int:
        if not isinstance(value, Integral) or int(value) < 0:
            raise LabkitError(f"A decision's prompt_tokens must be a whole number, 0 or more, not {value!r:.80}.")
        return int(value)

    if not isinstance(given, Mapping):
        return None if given is None else count(given)
    counts = dict(zip(_chosen("prompt_tokens", given, rows, "admitted"), map(count, given.values()), strict=True))
    unfed = {request.index: request.unfed for request in shown}
    for row, tokens in counts.items():
        if tokens > unfed[row.index]:
            raise LabkitError(
                f"The policy feeds {tokens} prompt tokens to request {row.index}, which has {unfed[row.index]} unfed."
            )
    return counts
