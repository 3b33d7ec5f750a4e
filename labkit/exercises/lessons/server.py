"""Lesson 11: queues, and what a cache forgets."""

from collections.abc import Callable
from itertools import product

from labkit.exercises.exercise import Exercise, Mistake


def queue_waits(arrivals: list[int], needs: list[int]) -> list[int]:
    """Return how long each request waits before the server starts on it."""
    waits, free_at = [], 0
    for arrival, need in zip(arrivals, needs, strict=True):
        start = max(arrival, free_at)
        waits.append(start - arrival)
        free_at = start + need
    return waits


def count_hits(turns: list[str], room: int) -> int:
    """Return how many turns find their chat in the cache."""
    held: list[str] = []  # the one that was used longest ago comes first
    hits = 0
    for chat in turns:
        if chat in held:
            hits += 1
            held.remove(chat)
        elif len(held) == room:
            held.pop(0)
        held.append(chat)
    return hits


def _never_idle(arrivals: list[int], needs: list[int]) -> list[int]:
    return [max(sum(needs[:number]) - arrival, 0) for number, arrival in enumerate(arrivals)]


def _only_the_one_before(arrivals: list[int], needs: list[int]) -> list[int]:
    ends = [0, *map(sum, zip(arrivals, needs, strict=True))]
    return [max(end - arrival, 0) for end, arrival in zip(ends, arrivals, strict=False)]


def _evicting(place: int, moves: bool) -> Callable[[list[str], int], int]:
    def count(turns: list[str], room: int) -> int:
        held, hits = list[str](), 0
        for chat in turns:
            hits += chat in held
            if chat in held and moves:
                held.remove(chat)
            if chat not in held:
                if len(held) == room:
                    held.pop(place)
                held.append(chat)
        return hits

    return count


QUEUE_WAITS = Exercise(
    lesson=11,
    solution=queue_waits,
    task="""
    **Watch a queue grow.** A server does one prefill at a time, in the order of arrival. Request `i` arrives at
    second `arrivals[i]`, and its prefill takes `needs[i]` seconds. With nothing to do, the server idles. Return the
    seconds that each request waits before its own prefill starts.
    """,
    hints=(
        "Keep one number: the second at which the server is next free.",
        "A request starts at the later of its arrival and that second.",
    ),
    example=([0, 1, 2, 9], [3, 3, 1, 2]),
    cases=tuple(
        (arrivals, list(needs))
        for arrivals in ([0, 1], [0, 5], [0, 1, 2], [0, 6, 7], [2, 2, 9])
        for needs in product((1, 3), repeat=len(arrivals))
    ),
    mistakes=(
        Mistake("Your server never idles. It cannot start a request that has not arrived.", _never_idle),
        Mistake("You wait only for the request before. But that one may have waited too.", _only_the_one_before),
        Mistake(
            "You count the request's own prefill. The wait ends when that starts.",
            lambda arrivals, needs: list(map(sum, zip(queue_waits(arrivals, needs), needs, strict=True))),
        ),
    ),
)

COUNT_HITS = Exercise(
    lesson=11,
    solution=count_hits,
    task="""
    **Evict the least recently used.** A prefix cache has `room` for so many chats, and starts empty. `turns` names the
    chat of each request, in order. A turn is a *hit* if its chat is in the cache. If it is not, it goes in, and a full
    cache first drops the chat whose last turn is longest ago. Return the number of hits.
    """,
    hints=(
        "Keep the chats in a list, in the order of their last turn.",
        "A hit moves its chat to the end of the list. A miss on a full list drops the first.",
    ),
    example=(["a", "b", "a", "c", "a", "b"], 2),
    cases=tuple(
        (list(turns), room)
        for turns in ("aa", "aba", "abca", "abaca", "abcb", "abacab", "abcabc")
        for room in (1, 2, 3)
    ),
    mistakes=(
        Mistake("You drop the chat that came first. A hit must make its chat the newest again.", _evicting(0, False)),
        Mistake("You drop the chat that was used last. Drop the one that was used longest ago.", _evicting(-1, True)),
        Mistake("Your cache never drops a chat.", lambda turns, room: len(turns) - len(set(turns))),
    ),
)

EXERCISES = (QUEUE_WAITS, COUNT_HITS)
