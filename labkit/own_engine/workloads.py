"""What the stages are run on: a drill small enough to draw, and races for the scoreboard."""

from dataclasses import dataclass
from math import ceil
from types import MappingProxyType

from labkit.foundation.models.model import Model
from labkit.own_engine.engine import BLOCK


@dataclass(frozen=True)
class Workload:
    prompts: tuple[str, ...]
    limits: tuple[int, ...]
    stops: tuple[str, ...] = ()  # each is one token
    max_rows: int = 3

    def ids(self, model: Model) -> list[list[int]]:
        return [model.tokenizer(prompt).input_ids for prompt in self.prompts]

    def stop_ids(self, model: Model) -> list[int]:
        stops = [model.tokenizer(stop, add_special_tokens=False).input_ids[-1] for stop in self.stops]
        return [*stops, *model.eos_ids]

    def blocks(self, model: Model, max_rows: int) -> int:
        """For the pads, a prefix and the running rows. There are none to spare, so blocks are used again."""
        longest = max(len(ids) + limit for ids, limit in zip(self.ids(model), self.limits, strict=True))
        return 1 + (1 + max_rows) * ceil(longest / BLOCK)


# Uneven in prompts and in replies. One prompt is the start of all the others, and drafts are both right and wrong.
DRILL = Workload(
    ("Say after me: one, two, one,", "Say after me:", "Say after me: red fish, blue fish", "Say after me: tick tock"),
    limits=(6, 2, 4, 2),
)

NOTICE = """\
Pool: open every day from seven in the morning until nine at night, but closed on public holidays.
Gym: members only.
Cafe: hot meals and cold drinks are served on the terrace from noon until the sun goes down.
Parking: free for two hours.
"""
QUESTIONS = (
    ("Can I get lunch?", "Cafe"),
    ("Where do I leave my car?", "Parking"),
    ("May my friend lift weights?", "Gym"),
    ("When can I swim?", "Pool"),
    ("Is it free?", "Parking"),
    ("Who can train?", "Gym"),
)
QUOTES = Workload(
    tuple(f"{NOTICE}\nQ: {question}\nThe notice says:\n{heading}:" for question, heading in QUESTIONS),
    limits=(20,) * len(QUESTIONS),
    stops=(".", "\n"),
)

# The last two tokens have often come up before, but what followed them then is wrong now.
COUNTING = Workload(("Count: 17, 18, 19,", "Count: 101, 102, 103,", "Count: 2001, 2002,"), limits=(16, 16, 16))

RACES = MappingProxyType({"quoting": QUOTES, "counting": COUNTING})
