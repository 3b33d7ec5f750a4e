"""How many tokens to draft. A schedule lives for one run, so nothing leaks into the next."""

from collections import deque
from statistics import StatisticsError, linear_regression, median

from labkit.engine.row import Row
from labkit.results.trace import Pass


class Constant:
    def __init__(self, tokens: int) -> None:
        self.tokens = tokens

    def lengths(self, rows: list[Row]) -> list[int]:
        return [self.tokens] * len(rows)

    def observe(self, passes: list[Pass]) -> None:
        """The passes of the last round: the draft's, then the target's."""


class Heuristic(Constant):
    """Two more after a round in which all were accepted, else one fewer."""

    def __init__(self, tokens: int) -> None:
        super().__init__(tokens)
        self.by_row: dict[int, int] = {}

    def lengths(self, rows: list[Row]) -> list[int]:
        return [self.by_row.get(row.index, self.tokens) for row in rows]

    def observe(self, passes: list[Pass]) -> None:
        for feed in (feed for step in passes if step.model == "target" for feed in step.feeds if feed.draft):
            length = self.by_row.get(feed.row, self.tokens)
            self.by_row[feed.row] = length + 2 if feed.accepted == len(feed.draft) else max(length - 1, 1)


class Adaptive(Constant):
    """Draft a token only while its chance of being used is worth more than its measured cost.

    If each is accepted with chance a, the k-th is used with chance a ** k. Its cost is the time that it adds to
    the round, counted in the tokens that this time would have given anyway.
    """

    MEMORY = 0.93  # per round. Old evidence fades, so a row that gave up drafting tries again later.
    MARGIN = 1.15  # costs are measured roughly, and a near tie is not worth the risk

    def __init__(self, tokens: int, relative_cost: float) -> None:
        super().__init__(tokens)
        self.relative_cost = relative_cost  # a draft pass against a target pass: a guess, until one is measured
        self.evidence: dict[int, tuple[float, float]] = {}  # by row: tokens accepted, and tokens tried
        self.checks: deque[tuple[int, float]] = deque(maxlen=32)  # tokens and seconds of the target's passes
        self.draft_seconds: deque[float] = deque(maxlen=32)
        self.gained = self.seconds = 0.0

    def lengths(self, rows: list[Row]) -> list[int]:
        if not self.checks:
            return [0] * len(rows)  # one plain round, as the yardstick
        cost = self.MARGIN * self._seconds_per_drafted_token(len(rows)) * self.gained / self.seconds
        return [sum(self._chance(row) ** k > cost for k in range(1, self.tokens + 1)) for row in rows]

    def observe(self, passes: list[Pass]) -> None:
        check = passes[-1]
        if check.kind not in ("decode", "check"):
            return
        self.checks.append((check.tokens_computed, check.seconds))
        # A draft that catches up on a long text pays once, and that says nothing of the rounds to come.
        drafts = [step.seconds for step in passes if step.model == "draft" and step.width <= 2]
        self.draft_seconds += drafts
        self.gained = self.MEMORY * self.gained + sum(feed.gained for feed in check.feeds)
        self.seconds = self.MEMORY * self.seconds + check.seconds + sum(drafts)
        for feed in check.feeds:
            accepted, tried = self.evidence.get(feed.row, (0, 0))
            tested = min(feed.accepted + 1, len(feed.draft))  # those after a rejection were never put to the test
            self.evidence[feed.row] = (self.MEMORY * accepted + feed.accepted, self.MEMORY * tried + tested)

    def _chance(self, row: Row) -> float:
        accepted, tried = self.evidence.get(row.index, (0, 0))
        return (accepted + 1.3) / (tried + 2)  # hopeful when nothing is known

    def _seconds_per_drafted_token(self, rows: int) -> float:
        tokens, seconds = zip(*self.checks, strict=True)
        try:
            checking = linear_regression(tokens, seconds).slope
        except StatisticsError:  # every pass so far had the same size
            checking = 0.0
        checking = max(checking, 0.02 * median(seconds) / rows)  # noise can make it look free
        drafting = median(self.draft_seconds) if self.draft_seconds else self.relative_cost * median(seconds)
        return checking + drafting / rows
