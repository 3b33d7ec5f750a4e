"""The result of `labkit.generate`, and how a notebook shows it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from html import escape
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

from labkit.foundation.notebook import folded, literal, table
from labkit.foundation.results import figures, storage
from labkit.foundation.results.figures import Comparison, Latency, compare, summarise
from labkit.foundation.results.trace import Trace

if TYPE_CHECKING:
    from labkit.replay.page import Replay


@dataclass(repr=False)
class Run:
    """Every list has one entry per prompt, in input order."""

    texts: list[str]  # cut before the stop string, without special tokens; "" when there is no tokenizer
    token_ids: list[list[int]]  # up to and including the EOS or the token that completed a stop
    finish_reasons: list[str]  # "eos", "stop", "length", or "interrupted"
    logprobs: list[list[float]]  # of each chosen token, under the model's unprocessed distribution
    prompt_ids: list[list[int]]
    arrivals: list[float]
    beams: list[list[dict[str, Any]]]  # with num_beams: the finished beams, best first
    trace: Trace
    seconds: float
    settings: dict[str, Any]  # the options in force, defaults filled in
    lossy: list[str]  # why the tokens may differ from each row's alone; empty when they may not
    notes: list[str]  # what the engine decided on the caller's behalf
    environment: dict[str, Any]  # the model, versions and hardware
    labels: dict[int, str] = field(default_factory=dict)  # each id's text, so that pictures need no tokenizer
    estimated: bool = False  # its times come from a cost model, not from a clock

    @property
    def layout(self) -> str:
        """The layout that ran, which is not the one asked for after a fallback."""
        return self.settings["layout"]

    @property
    def interrupted(self) -> bool:
        return "interrupted" in self.finish_reasons

    @property
    def tokens_per_second(self) -> float:
        return sum(map(len, self.token_ids)) / self.seconds if self.seconds else 0.0

    def compare(self, reference: "Run", common_length: bool = False) -> Comparison:
        """Rows that agree, each row's first differing token, and the drift of the log-probabilities.

        With `common_length`, a row that merely ends sooner in one run agrees: for runs with different limits or stops.
        """
        return compare(self, reference, common_length)

    def record(self) -> dict[str, Any]:
        """Its totals and settings: one line in the table of a sweep, `DataFrame(run.record() for run in runs)`."""
        return figures.of_run(self)

    def row_records(self) -> list[dict[str, Any]]:
        """One for each prompt, for `pandas.DataFrame`."""
        return figures.of_rows(self)

    def pass_records(self) -> list[dict[str, Any]]:
        """One for each pass, for `pandas.DataFrame`."""
        return [figures.of_pass(number, pass_, self.estimated) for number, pass_ in enumerate(self.trace)]

    def token_times(self) -> list[list[float]]:
        """When each row got each of its tokens, in seconds after it arrived."""
        times: list[list[float]] = [[] for _ in self.token_ids]
        for pass_ in self.trace.of("target"):
            # The beams of a prompt are several feeds, and advance by one token together.
            for row, gained in {feed.row: feed.gained for feed in pass_.feeds if feed.gained}.items():
                times[row] += [pass_.started + pass_.seconds - self.arrivals[row]] * gained
        return times

    def ttft(self) -> list[float | None]:
        """Each row's time to first token, from its arrival."""
        return [times[0] if times else None for times in self.token_times()]

    first_token_seconds = ttft

    def tpot(self) -> list[float | None]:
        """Each row's time per output token, after its first. None for a row without a second token."""
        return list(map(figures.tpot, self.token_times()))

    def end_to_end(self) -> list[float | None]:
        """Each row's time from its arrival to its last token."""
        return [times[-1] if times else None for times in self.token_times()]

    def meets(
        self, ttft: float | None = None, tpot: float | None = None, end_to_end: float | None = None
    ) -> list[bool]:
        """For each row, whether it was served within these targets, in seconds."""
        return figures.meets(self.token_times(), ttft=ttft, tpot=tpot, end_to_end=end_to_end)

    def goodput(self, ttft: float | None = None, tpot: float | None = None, end_to_end: float | None = None) -> float:
        """Requests per second that were served within these targets."""
        return sum(self.meets(ttft, tpot, end_to_end)) / self.seconds if self.seconds else 0.0

    def token_gaps(self) -> list[list[float]]:
        return [[later - earlier for earlier, later in pairwise(times)] for times in self.token_times()]

    def latency(self) -> Latency:
        """What its users would have felt, and how much it served."""
        return summarise(self.token_times(), self.seconds, self.estimated)

    def replay(self, beside: "Run | None" = None, names: Sequence[str] | None = None, start: int = 0) -> "Replay":
        """A player for its passes, which opens on pass `start`. It shows in a notebook, and has `save("run.html")`.

        A run `beside` it plays on the same clock. `names` has a heading for each run.
        """
        from labkit.replay.page import Replay  # the one call upwards: its still picture needs the plots

        return Replay([self] if beside is None else [self, beside], names, start)

    def save(self, path: str | Path) -> None:
        """Write the whole run as JSON. `Run.load` needs no model to read it."""
        storage.save({field.name: getattr(self, field.name) for field in fields(self)}, storage.as_path(path))

    @staticmethod
    def load(path: str | Path) -> "Run":
        return Run(**storage.load(storage.as_path(path), [field.name for field in fields(Run)]))

    def _repr_html_(self) -> str:
        return _as_html(self)

    def __repr__(self) -> str:
        promise = _promise(self, f"lossy: {'; '.join(self.lossy)}")
        if self.estimated:
            promise = (
                f"estimated: {self.seconds:,.2f} s for {self.environment['model']} on {self.environment['hardware']}"
            )
        return f"Run({len(self.texts)} rows, {len(self.trace)} passes, {self.layout}, {promise})"


def _promise(run: Run, lossy: str) -> str:
    """A sample is one of many right answers, so it is never called exact."""
    temperature, seed, words = run.settings.get("temperature"), run.settings.get("seed"), []
    if any(temperature) if isinstance(temperature, list) else temperature:
        seeds = "a seed for each row" if isinstance(seed, list) else f"seed={seed}"
        words.append("sampled" if seed is None else f"sampled with {seeds}")
    return ", ".join(words + [lossy] * bool(run.lossy)) or "exact"


FIRST_ROWS, MAX_ROWS = 10, 200
MAIN_SETTINGS = ("layout", "cache", "share_prefix", "max_rows", "max_new_tokens")
MAIN_IF_SET = ("draft", "temperature", "stop", "chunk_size", "memory_limit")


def _as_html(run: Run) -> str:
    settings = {name: value for name, value in run.settings.items() if name != "kernels"}  # those vary by machine
    main = [name for name in settings if name in MAIN_SETTINGS or (name in MAIN_IF_SET and settings[name])]
    every = table(("option", "in force"), ([escape(name), literal(repr(v), 200)] for name, v in settings.items()))
    summary = ", ".join(f"{name}={settings[name]!r:.40}" for name in main)
    remarks = [*(f"Lossy: {reason}." for reason in run.lossy), *run.notes]
    return "".join(
        [
            f"<div><p>{_headline(run)}</p>",
            _replies(run),
            folded(f"Settings: {literal(summary)}" if summary else "Settings", every),
            *(f"<div>{escape(remark)}</div>" for remark in remarks),
            "</div>",
        ]
    )


def _headline(run: Run) -> str:
    rows, tokens = len(run.texts), sum(map(len, run.token_ids))
    time = f"{run.seconds:,.2f} s" if run.seconds >= 0.1 else f"{run.seconds * 1e3:.1f} ms"
    promise = _promise(run, "lossy")
    if run.estimated:
        promise = f"estimated for {run.environment.get('hardware')}, not measured"
    facts = f"{run.environment.get('model')}, {len(run.trace):,} passes, {promise}"
    return f"<b>{rows:,} {'row' if rows == 1 else 'rows'}, {tokens:,} new tokens in {time}</b> ({escape(facts)})"


def _replies(run: Run) -> str:
    def rows(numbers: range) -> str:
        lines = ([str(n), _reply(run, n), str(len(run.token_ids[n])), escape(run.finish_reasons[n])] for n in numbers)
        return table(("row", "reply", "tokens", "ended by"), lines)

    count = len(run.texts)
    if count <= FIRST_ROWS:
        return rows(range(count))
    shown = min(count, MAX_ROWS)
    rest = f"; run.texts has all {count:,}" if count > shown else ""
    return rows(range(FIRST_ROWS)) + folded(f"Rows {FIRST_ROWS} to {shown - 1}{rest}", rows(range(FIRST_ROWS, shown)))


def _reply(run: Run, row: int) -> str:
    if run.texts[row] or run.labels:
        return literal(run.texts[row])
    return "<i>(no text)</i>" if run.estimated else literal(str(run.token_ids[row]))  # there was no tokenizer
