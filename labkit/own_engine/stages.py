"""The six stages: what the learner writes, and which switch of the engine it turns on."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from labkit.own_engine import cases, engine, mistakes


@dataclass(frozen=True, repr=False)
class Stage:
    number: int
    title: str
    names: tuple[str, ...]  # of the definitions in engine.py
    cases: tuple[Callable[[Any], cases.Seen], ...]
    mistakes: tuple[mistakes.Slip, ...]
    hints: tuple[str, ...]
    telling_pass: int  # of the drill: the one that shows the stage at work

    @property
    def solution(self) -> str:
        return "\n\n".join(inspect.getsource(getattr(engine, name)) for name in self.names)

    def switches(self, max_rows: int) -> dict[str, Any]:
        """For `engine.generate`: everything up to this stage is on."""
        return {
            "keep_cache": self.number >= 2,
            "max_rows": max_rows if self.number >= 3 else 1,
            "share": self.number >= 4,
            "continuous": self.number >= 5,
            "draft_length": 4 if self.number >= 6 else 0,
        }

    def __repr__(self) -> str:
        return f"Stage {self.number}, {self.title}"


STAGES = (
    Stage(
        1,
        "attention",
        ("attention",),
        (cases.one_head, cases.grouped_heads, cases.padded_rows),
        mistakes.ATTENTION,
        (
            "`keys.repeat_interleave(heads // groups, dim=1)` gives every head its group's keys. Values need the same.",
            "`queries @ keys.transpose(2, 3)` is [rows, heads, fed, seen]. Scale it, add the mask, take the softmax "
            "over the last axis, and multiply by the values.",
        ),
        telling_pass=1,
    ),
    Stage(
        2,
        "the KV cache",
        ("KVCache",),
        (cases.written_and_read, cases.two_layers, cases.nothing_written),
        mistakes.CACHE,
        (
            "Keep two tensors, each `like.new_zeros(layers, slots, heads, dim)`.",
            "`self.keys[layer, slots]` is [rows, tokens, heads, dim], to read or to assign to. `transpose(1, 2)` turns "
            "that into the model's order, and back.",
        ),
        telling_pass=1,
    ),
    Stage(
        3,
        "a padded batch",
        ("pad_batch",),
        (cases.uneven_prompts, cases.uneven_caches, cases.both_uneven),
        mistakes.BATCH,
        (
            "`left_pad([row.unfed for row in rows])` is the first of the three. A row's positions start at "
            "`row.cached`.",
            "Left-pad `row.cached` ones for each row, and then `len(row.unfed)` ones. Join the two with `torch.cat`.",
        ),
        telling_pass=0,
    ),
    Stage(
        4,
        "a shared prefix",
        ("share_prefix",),
        (cases.common_start, cases.prompt_within_another, cases.third_differs, cases.nothing_shared),
        mistakes.PREFIX,
        (
            "The rows agree at a position if `{row.tokens[position] for row in rows}` has one member.",
            "Stop one token before the end of the shortest prompt. Each row will add to its slots, so it needs a list "
            "of its own.",
        ),
        telling_pass=1,
    ),
    Stage(
        5,
        "blocks and a scheduler",
        ("take_blocks", "schedule"),
        (cases.blocks_after_a_prefix, cases.places_open_up, cases.memory_is_short, cases.an_exact_fit),
        mistakes.SCHEDULER,
        (
            "`free.pop()` takes a block. Its slots are `range(block * BLOCK, (block + 1) * BLOCK)`.",
            "Admit `waiting[0]` while there is such a row, a place for it, and enough blocks. `running = ...` would "
            "change only your own name for the list: use `remove`, `append` and `pop`.",
        ),
        telling_pass=4,
    ),
    Stage(
        6,
        "the check of a draft",
        ("check_draft",),
        (cases.no_draft, cases.all_right, cases.wrong_in_the_middle, cases.wrong_at_once),
        mistakes.DRAFT,
        (
            "`logits.argmax(dim=1).tolist()` gives the model's choices. Guess `i` is right if it equals choice `i`, "
            "and all before it were right.",
            "With `n` right guesses, the new tokens are the first `n + 1` choices, and `len(row.draft) - n` guesses "
            "leave the cache.",
        ),
        telling_pass=2,
    ),
)
