"""Lesson 6: when is a bigger batch free?"""

from itertools import product

from labkit.exercises.exercise import Exercise, Mistake


def pass_seconds(tokens: int, weights: int, bytes_per_weight: int, flops: float, bandwidth: float) -> float:
    """Return the shortest time in which one pass over `tokens` tokens can run."""
    arithmetic = 2 * weights * tokens / flops
    reading = weights * bytes_per_weight / bandwidth
    return max(arithmetic, reading)


def knee(bytes_per_weight: int, flops: float, bandwidth: float) -> float:
    """Return the number of tokens in a pass at which arithmetic takes as long as reading the weights."""
    # Solve 2 * weights * tokens / flops == weights * bytes_per_weight / bandwidth. The weights cancel.
    return bytes_per_weight * flops / (2 * bandwidth)


PASS_SECONDS = Exercise(
    lesson=6,
    solution=pass_seconds,
    task="""
    **Predict a pass.** A pass does two jobs. It *reads* all of the model's `weights` from memory once, however many
    tokens it feeds, at `bandwidth` bytes a second. And it does *arithmetic*: 2 operations, a multiply and an add, for
    each weight and each token, at `flops` operations a second. The *roofline* model says that the two jobs overlap, so
    the slower one sets the time. Return that time in seconds.
    """,
    hints=(
        "Work out each job's time by itself: an amount divided by a rate.",
        "Only the arithmetic grows with `tokens`. Take the `max` of the two.",
    ),
    example=(8, 100, 4, 1000, 200),
    cases=(*product((1, 2, 8, 64), (10, 100), (2, 4), (100, 1000), (20, 50)), (512, 135_000_000, 4, 1e11, 3e10)),
    mistakes=(
        Mistake(
            "You add the two times. They overlap, so only the slower one counts.",
            lambda tokens, weights, size, flops, bandwidth: 2 * weights * tokens / flops + weights * size / bandwidth,
        ),
        Mistake(
            "You read the weights again for each token. One read serves them all: that is why batching pays.",
            lambda tokens, *machine: tokens * pass_seconds(1, *machine),
        ),
        Mistake(
            "You count one operation for each weight and token. There are two: a multiply and an add.",
            lambda tokens, weights, size, flops, bandwidth: pass_seconds(tokens, weights, size, 2 * flops, bandwidth),
        ),
        Mistake(
            "`bandwidth` is in bytes a second, and each weight takes `bytes_per_weight` bytes.",
            lambda tokens, weights, size, *machine: pass_seconds(tokens, weights, 1, *machine),
        ),
    ),
)

KNEE = Exercise(
    lesson=6,
    solution=knee,
    task="""
    **Find the knee.** With few tokens, a pass waits for memory, and one more token is free. With many, it waits for
    arithmetic, and every token costs time. The *knee* is the number of tokens at which the two jobs of `pass_seconds`
    take equally long. Return it without rounding. You are not told the size of the model: why is it not needed?
    """,
    hints=(
        "Write the two times from `pass_seconds` as equal, and solve for `tokens`.",
        "`2 * weights * tokens / flops == weights * bytes_per_weight / bandwidth`. The weights cancel.",
    ),
    example=(4, 1000, 200),
    cases=(*product((1, 2, 4), (100, 250, 1000), (10, 40)), (4, 1e11, 3e10)),
    mistakes=(
        Mistake("Twice too high. A token costs 2 operations for each weight.", lambda *case: 2 * knee(*case)),
        Mistake(
            "`bytes_per_weight` is missing. Wider weights take longer to read, which leaves room for more tokens.",
            lambda size, flops, bandwidth: knee(1, flops, bandwidth),
        ),
        Mistake(
            "That is the machine's operations per byte. Multiply by the bytes read for each operation on one token.",
            lambda size, flops, bandwidth: flops / bandwidth,
        ),
        Mistake("The ratio is upside down. Faster arithmetic makes more tokens free.", lambda *case: 1 / knee(*case)),
    ),
)

EXERCISES = (PASS_SECONDS, KNEE)
