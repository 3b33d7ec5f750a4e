"""Copies of our engine: with a learner's definitions in it, or with one of the usual wrong answers.

Each wrong answer is an edit to our solution, so that it is wrong in one way only.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import permutations
from types import CodeType, ModuleType
from typing import Any

from labkit.exercises.exercise import Mistake
from labkit.own_engine import engine

Pieces = Mapping[str, Any]  # functions and classes, by their names in engine.py
SOURCE = inspect.getsource(engine)


def assemble(pieces: Pieces, source: str = SOURCE) -> Any:
    """The rest of the engine looks its pieces up by name, so it calls the ones put in here."""
    module = ModuleType(engine.__name__)
    exec(_compiled(source), vars(module))
    vars(module).update(pieces)
    return module


@lru_cache(64)
def _compiled(source: str) -> CodeType:
    return compile(source, engine.__file__, "exec")


@dataclass(frozen=True)
class Edited:
    """Our engine, with the text `right` replaced by `wrong`. Calling it tries a case."""

    right: str
    wrong: str

    def engine(self) -> Any:
        return assemble({}, SOURCE.replace(self.right, self.wrong))

    def __call__(self, case: Callable[[Any], dict[str, Any]]) -> list[Any]:
        return list(case(self.engine()).values())


def edit(explanation: str, right: str, wrong: str) -> Mistake:
    return Mistake(explanation, Edited(right, wrong))


ATTENTION = (
    edit(
        "The heads meet the wrong group's keys. Neighbouring heads share a group: 0, 0, 1, 1. `repeat` gives "
        "0, 1, 0, 1, so use `repeat_interleave`.",
        "repeat_interleave(group, dim=1)",
        "repeat(1, group, 1, 1)",
    ),
    edit(
        "There are fewer groups than heads. Repeat each group's keys and values for all of its heads.",
        "group = queries.shape[1] // keys.shape[1]",
        "group = 1",
    ),
    edit("The scores are not scaled. Divide them by the square root of `dim`.", " / queries.shape[3] ** 0.5", ""),
    edit("You divide the scores by `dim`. Divide by its square root.", "shape[3] ** 0.5", "shape[3]"),
    edit("The mask is not used, so tokens see the future. Add it to the scores.", "scores + mask", "scores"),
    edit(
        "The softmax runs over the queries. It is one query's weights that add up to 1, so take it over the keys.",
        "scores + mask, dim=3",
        "scores + mask, dim=2",
    ),
    edit(
        "You make a causal mask of your own. The one that you are given also hides pads, and allows for a cache.",
        "scores + mask",
        "scores + torch.full_like(scores, -torch.inf).triu(1)",
    ),
)

CACHE = (
    edit("All the layers use the same slots, so each overwrites the one before.", "[layer, slots]", "[0, slots]"),
    edit(
        "Keys and values are one tensor, so the values overwrite the keys.",
        "self.values = like.new_zeros(layers, slots, heads, dim)",
        "self.values = self.keys",
    ),
    edit(
        "`read` returns [rows, tokens, heads, dim]. The model wants the heads before the tokens.",
        "slots].transpose(1, 2)",
        "slots]",
    ),
    edit(
        "`reshape` keeps the numbers in their order, which mixes up heads and tokens. Swap the axes with `transpose`.",
        "s.transpose(1, 2)\n",
        "s.reshape(*slots.shape, keys.shape[1], -1)\n",
    ),
    edit(
        "The cache ignores the dtype of `like`, and probably its device too. `like.new_zeros` takes both.",
        "like.new_zeros",
        "torch.zeros",
    ),
)

_POSITIONS = "range(row.cached, row.cached + len(row.unfed))"
_MASK = "torch.cat([old, new], dim=1)"
_RETURNED = {"the ids": "input_ids", "the mask": _MASK, "the positions": "position_ids"}
BATCH = (
    edit(
        "The positions start from 0 in every pass. They go on from `row.cached`.", _POSITIONS, "range(len(row.unfed))"
    ),
    edit(
        "The positions count the pads. A token's position is the number of its own row's tokens before it.",
        f"left_pad([{_POSITIONS} for row in rows])",
        "old.shape[1] + torch.arange(new.shape[1]).expand_as(new)",
    ),
    edit("The mask covers only the fed tokens. It needs the columns of the cached ones first.", _MASK, "new"),
    edit("The mask hides no pads, so the tokens attend to them.", _MASK, f"torch.ones_like({_MASK})"),
    edit(
        "The mask has all its pads at the far left. The cached part and the fed part are each padded separately.",
        _MASK,
        "left_pad([[1] * (row.cached + len(row.unfed)) for row in rows])",
    ),
    edit(
        "The mask hides every token with the pad's id, but a real token can have that id. Use the rows' lengths.",
        "left_pad([[1] * len(row.unfed) for row in rows])",
        "(input_ids != 0).long()",
    ),
    edit(
        "The pads are on the right, where the engine reads each row's logits. Put them on the left.",
        "[0] * (width - len(each)) + list(each)",
        "list(each) + [0] * (width - len(each))",
    ),
    *(
        edit(
            f"You return {', '.join(order)}. The order is `input_ids`, `attention_mask`, `position_ids`.",
            f"return {', '.join(_RETURNED.values())}",
            f"return {', '.join(map(_RETURNED.__getitem__, order))}",
        )
        for order in list(permutations(_RETURNED))[1:]
    ),
)

PREFIX = (
    edit(
        "The rows hold one and the same list of slots, so they write over each other's tokens. Give each a copy.",
        "slots.copy()",
        "slots",
    ),
    edit(
        "A prompt can lie wholly in the prefix. It then has no token to feed, and gets no logits. Leave one out.",
        "for row in rows) - 1",
        "for row in rows)",
    ),
    edit(
        "`row.cached` stays 0, so every row feeds the prefix again, and nothing is saved.",
        "slots.copy(), length",
        "slots.copy(), 0",
    ),
    edit(
        "The rows are told that the prefix is cached, but not where. Give them its slots.",
        "slots.copy(), length",
        "[], length",
    ),
    edit(
        "Only the first two rows are compared. The prefix ends where any row differs.",
        "row.tokens[length] for row in rows}",
        "row.tokens[length] for row in rows[:2]}",
    ),
    edit("With nothing in common, you call `prefill` with no tokens. Skip it.", "if length:", "if True:"),
)

SCHEDULER = (
    edit(
        "The blocks stay in `free`, so the next row gets the same ones.",
        "[free.pop() for _ in range(row.blocks_needed)]",
        "free[: row.blocks_needed]",
    ),
    edit("A block's number is not its first slot. Multiply it by `BLOCK`.", "block * BLOCK + offset", "block + offset"),
    edit("The new slots replace those of the prefix. Add them to the list.", "row.slots += [", "row.slots = ["),
    edit(
        "A finished row's blocks do not return to the caller's list, so memory runs out. Use `free += row.blocks`.",
        "free += row.blocks",
        "pass",
    ),
    edit(
        "You remove rows from `running` while looping over it, which skips the next one. Loop over a copy.",
        "[row for row in running if not row.left]",
        "(row for row in running if not row.left)",
    ),
    edit("You admit one row a step. Go on while there is room.", "while waiting and", "if waiting and"),
    edit(
        "You admit a row without asking whether its blocks are free.", " and waiting[0].blocks_needed <= len(free)", ""
    ),
    edit("You admit more than `max_rows` rows.", " and len(running) < max_rows", ""),
)

_ROLL_BACK = "row.cached -= len(row.draft) - accepted"
DRAFT = (
    edit("The rejected guesses stay in the cache, as if the row had said them. Roll it back.", _ROLL_BACK, "pass"),
    edit(
        "You roll back the accepted guesses too, so they are fed a second time.",
        _ROLL_BACK,
        "row.cached -= len(row.draft)",
    ),
    edit(
        "You count the model's own token as cached. It has been chosen, but not yet fed.",
        _ROLL_BACK,
        f"{_ROLL_BACK} - 1",
    ),
    edit(
        "You return only the accepted guesses. The model's choice after them is right too, and may be the only token.",
        "choices[: accepted + 1]",
        "choices[:accepted]",
    ),
    edit(
        "You count matches after a wrong guess. Those choices follow a token that the row never gets, so stop there.",
        "row.draft[accepted] == choices[accepted]",
        "accepted < sum(map(int.__eq__, row.draft, choices))",
    ),
    edit(
        "Each guess is compared with the choice after it. `logits[0]` comes from the token before the first guess.",
        "== choices[accepted]",
        "== choices[accepted + 1]",
    ),
)
