"""How long a draft should be, and what its check does to sampled tokens."""

from collections import Counter
from collections.abc import Mapping
from statistics import median

from labkit.foundation.results.run import Run
from labkit.plots.charts import draw_bars, draw_curves
from labkit.plots.style import FAINT, Picture, token_text


def draw_draft_lengths(machines: Mapping[str, Mapping[int, Run]]) -> Picture:
    """For each machine, its runs by k, with k = 0 for no draft. The formula is drawn for the first machine."""
    first = next(iter(machines.values()))
    lengths, (chance, cost) = list(first), _chance_and_cost(first)
    expected = [sum(chance**i for i in range(k + 1)) for k in lengths]
    gained = {
        "measured": [_tokens_a_round(run) for run in first.values()],
        f"the formula's estimate, a = {chance:.2f}": expected,
    }
    speed_ups = {}
    for name, runs in machines.items():
        own = {k: _decoding_seconds(runs[0]) / _decoding_seconds(run) for k, run in runs.items()}
        label = f"{name}{', estimated' if runs[0].estimated else ''}: best k = {max(own, key=own.__getitem__)}"
        speed_ups[label] = list(own.values())
    formula = [tokens / (1 + k * cost) for k, tokens in zip(lengths, expected, strict=True)]
    speed_ups[f"the formula's estimate, c = {cost:.2f}"] = formula
    charts = {"tokens a round": gained, "speed-up of decoding (×)": speed_ups}
    picture = draw_curves(lengths, "k (tokens drafted a round)", charts)
    picture.axes[1].axhline(1, color=FAINT, linewidth=0.8)
    picture.axes[1].legend(frameon=False, fontsize=9, loc="lower right")
    picture.axes[1].set_ylim(0, max(map(max, speed_ups.values())) * 1.08)
    return picture


def draw_speed_ups(texts: Mapping[str, Mapping[str, Run]]) -> Picture:
    """For each kind of text, the speed of each run's decoding against the first's."""
    gains: dict[str, list[float]] = {}
    for runs in texts.values():
        plain = _decoding_seconds(next(iter(runs.values())))
        for name, run in runs.items():
            label = f"{name} (estimated)" if run.estimated else name
            gains.setdefault(label, []).append(plain / _decoding_seconds(run))
    return draw_bars(list(texts), gains, "speed-up of decoding (×)")


def draw_sampled(run: Run, probabilities: Mapping[int, float], title: str = "") -> Picture:
    """Rows that each drafted once, for their second token. `probabilities` are the target's at that place."""
    guesses = Counter(feed.draft[0] for feed in run.trace.feeds() if feed.draft)
    outputs, rows = Counter(ids[1] for ids in run.token_ids), len(run.token_ids)
    tokens = list(dict.fromkeys([*probabilities, *guesses]))
    shares = {
        "the draft's guesses": [100 * guesses[token] / rows for token in tokens],
        "the output": [100 * outputs[token] / rows for token in tokens],
        "the target's probabilities": [round(100 * probabilities.get(token, 0), 1) for token in tokens],
    }
    return draw_bars([token_text(run.labels, token, 12) for token in tokens], shares, f"% of {rows} rows", title)


def _decoding_seconds(run: Run) -> float:
    """From the first token on. That includes a draft model's reading of the prompt."""
    return run.seconds - (run.first_token_seconds()[0] or 0)


def _tokens_a_round(run: Run) -> float:
    gained = [feed.gained for feed in run.trace.feeds() if not feed.prefills]
    return sum(gained) / max(len(gained), 1)


def _chance_and_cost(runs: Mapping[int, Run]) -> tuple[float, float]:
    feeds = [feed for run in runs.values() for feed in run.trace.feeds()]
    tried = sum(min(feed.accepted + 1, len(feed.draft)) for feed in feeds)  # none is tried after a miss
    drafts = [pass_.seconds for run in runs.values() for pass_ in run.trace.of("draft")] or [0.0]
    cost = median(drafts) / median(pass_.seconds for pass_ in runs[0].trace)
    return sum(feed.accepted for feed in feeds) / max(tried, 1), cost
