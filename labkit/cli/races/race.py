"""Timing contenders fairly: tuned first, then interleaved and repeated, with their tokens compared."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from statistics import median

from labkit.bench.machine import measure_roofline
from labkit.cli.races.peers import Tokens
from labkit.errors import LabkitError
from labkit.foundation.kernels.choice import TOKEN_COUNTS
from labkit.foundation.models.model import Model
from labkit.foundation.results.run import Run
from labkit.foundation.timing import race, timed
from labkit.textbook.device import is_out_of_memory

Attempt = Callable[[], Tokens | Run]


@dataclass(eq=False)
class Contender:
    name: str
    settings: Mapping[str, Attempt]  # each is tried once, which also warms it up, and the fastest runs the race
    best: str = ""
    seconds: list[float] = field(default_factory=list)
    result: Tokens | Run = field(default_factory=list)
    problem: str = ""

    def attempt(self, setting: str) -> None:
        self.result = self.settings[setting]()
        if isinstance(self.result, Run):
            whole(self.result)


@dataclass
class Race:
    title: str
    model: Model
    contenders: list[Contender]  # labkit's own entry first: every ratio is against it
    show_limit: bool = False

    def run(self, repeats: int) -> None:
        for contender in self.contenders:
            self._tune(contender)
        runners = {each: partial(each.attempt, each.best) for each in self.contenders if not each.problem}
        print(f"  timing {repeats} rounds", file=sys.stderr, flush=True)
        for contender, seconds in race(runners, repeats, self.model.device).items():
            contender.seconds = seconds

    def agreeing(self, contender: Contender) -> int:
        pairs = zip(self._tokens(self.contenders[0]), self._tokens(contender), strict=False)
        return sum(ours == theirs for ours, theirs in pairs)

    @property
    def agrees(self) -> bool:
        rows = len(self._tokens(self.contenders[0]))
        return all(self.agreeing(contender) == rows for contender in self.contenders if not contender.problem)

    def report(self) -> str:
        ours, rows = self.contenders[0], len(self._tokens(self.contenders[0]))
        lines = [self.title, f"  {'':54}{'seconds':>8}  {'its time / first line':<24}same tokens"]
        for contender in self.contenders:
            name = f"{contender.name} ({contender.best})" if contender.best else contender.name
            if contender.problem:
                lines.append(f"  {name:54}could not run: {contender.problem}")
                continue
            ratios = [theirs / own for theirs, own in zip(contender.seconds, ours.seconds, strict=True)]
            ratio = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            lines.append(f"  {name:54}{median(contender.seconds):8.2f}  {ratio:<24}{self.agreeing(contender)}/{rows}")
        assert isinstance(ours.result, Run)
        if drafted := ours.result.trace.drafted_tokens:
            lines.append(f"  {ours.result.trace.accepted_tokens} of {drafted} drafted tokens were accepted.")
        if set(kernels := ours.result.settings["kernels"]) != {"torch"}:
            chosen = zip(TOKEN_COUNTS, kernels, strict=True)
            lines.append(f"  CPU kernels, by the tokens in a pass: {', '.join(f'{n}: {name}' for n, name in chosen)}.")
        if self.show_limit:
            roof = measure_roofline(self.model)
            share = roof.share_reached(ours.result) * ours.result.seconds / median(ours.seconds)
            machine = f"{roof.flops / 1e9:.0f} GFLOP/s, {roof.bandwidth / 1e9:.0f} GB/s"
            lines.append(f"  labkit reaches {share:.0%} of this machine's limit for its passes ({machine}).")
        return "\n".join(lines + [f"  Lossy: {reason}." for reason in ours.result.lossy])

    def _tune(self, contender: Contender) -> None:
        timings = {}
        for setting in contender.settings:
            try:
                timings[setting] = timed(partial(contender.attempt, setting), self.model.device)[0]
                print(f"  {timings[setting]:7.2f} s  {contender.name} {setting}", file=sys.stderr, flush=True)
            except Exception as error:  # a peer that cannot run here is reported, not left out in silence
                if contender is self.contenders[0] or (isinstance(error, LabkitError) and "memory" not in str(error)):
                    raise
                contender.problem = "out of memory" if is_out_of_memory(error) else repr(error)[:120]
        if timings:
            contender.best, contender.problem = min(timings, key=timings.__getitem__), ""

    def _tokens(self, contender: Contender) -> Tokens:
        """Without the EOS and the pads that follow it, which the contenders report in different ways."""
        rows = contender.result.token_ids if isinstance(contender.result, Run) else contender.result
        endings = {self.model.pad_id, *self.model.eos_ids}
        return [row[: max((i + 1 for i, t in enumerate(row) if t not in endings), default=0)] for row in rows]


def whole(run: Run) -> Run:
    if run.interrupted:
        raise KeyboardInterrupt
    return run
