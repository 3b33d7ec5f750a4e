"""How much load a server can take."""

from typing import Any

from labkit.simulation.load import as_load
from labkit.simulation.simulate import simulate

STEPS = 6  # of halving the interval, which leaves under 2% of the ceiling


def highest_rate(model: Any, requests: Any, first_token: float, between_tokens: float, **options: Any) -> float:
    """An estimate of the most requests a second, as Poisson arrivals, that meet both targets.

    The targets are seconds, for the 99th percentile. `options` go to `simulate`. It is 0 if no rate meets them.
    """
    load = as_load(requests)
    # A short burst can be absorbed, but nothing above what a saturated server gets through can be kept up.
    saturated = simulate(model, load.lengths, **options)
    low, high = 0.0, saturated.latency().requests_per_second
    for _ in range(STEPS if high else 0):
        rate = (low + high) / 2
        found = simulate(model, load.at(rate), **options).latency()
        meets = found.first_token_p99 <= first_token and found.between_tokens_p99 <= between_tokens
        low, high = (rate, high) if meets else (low, rate)
    return low
