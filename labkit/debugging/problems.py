"""What each mistake is called, how it is mended, and which lesson explains it."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any

from labkit.debugging.follower import Follower
from labkit.debugging.record import Finding, Line
from labkit.errors import LabkitError
from labkit.teaching.notebooks import notebook_paths

LOOP, PADDING, PREFIX = "01_decoding_loop.ipynb", "02_padding.ipynb", "03_shared_prefix.ipynb"
CACHES, STOPPING, DRAFTS = "05_cache_formats.ipynb", "07_stopping.ipynb", "08_speculation.ipynb"
DEBUGGING = "13_debug_your_own_loop.ipynb"
COUNT = "Pass position_ids = (attention_mask.cumsum(-1) - 1).clamp(min=0)[:, -input_ids.shape[1]:] in every pass."
GIVEN = "a token at position {right} is given {given}"
EXTEND = "attention_mask = torch.cat([attention_mask, attention_mask.new_ones(len(attention_mask), 1)], dim=1)"
NEW_CACHE = "Give each batch a new cache."
TOGETHER = "When rows are dropped or reordered, select the same rows of the ids, the mask and the cache."

# name: (what is wrong, the fix, the lesson)
MISTAKES = MappingProxyType(
    {
        "pads_attended": ("pads are attended to", "Pass an attention_mask that is 0 on them, in every pass.", PADDING),
        "right_padding": (
            "the last column is a pad, and the next token is read there",
            'Pad on the left: tokenizer.padding_side = "left".',
            PADDING,
        ),
        "positions_count_pads": (f"the positions count the pads: {GIVEN}", COUNT, PADDING),
        "positions_stuck": (f"the positions do not advance: {GIVEN}, as was the token before it", COUNT, LOOP),
        "positions_restart": (f"the positions start again after the cache: {GIVEN}", COUNT, PREFIX),
        "positions_off_by_one": (f"the positions are off by one: {GIVEN}", COUNT, PADDING),
        "positions_wrong": (f"the positions do not count the row's own tokens: {GIVEN}", COUNT, PADDING),
        "positions_shape": ("position_ids has shape {given}, and the fed tokens need {needed}", COUNT, PADDING),
        "mask_not_extended": (
            "the mask was not extended: it has {given} columns, and the cached and fed tokens need {needed}",
            f"Add a column for each token that you feed: {EXTEND}.",
            LOOP,
        ),
        "mask_values": (
            "the mask holds values other than 0 and 1",
            "A 2D mask is 1 for a token, 0 for a pad.",
            PADDING,
        ),
        "mask_hides_fed": (
            "the mask hides the tokens that are fed",
            "A mask is 1 for a token and 0 for a pad. Extend it with ones.",
            PADDING,
        ),
        "mask_hides_eos": (
            "the mask hides an EOS inside the prompt, as if it were a pad",
            "Use the tokenizer's attention_mask. input_ids != pad_token_id is wrong when the pad is also the EOS.",
            PADDING,
        ),
        "mask_hides_tokens": ("the mask hides {lost} of the row's own cached tokens", TOGETHER, STOPPING),
        "mask_not_causal": (
            "the full mask lets tokens see later ones",
            "A 4D mask is booleans, or is added to the scores: 0 where a token may look, and -inf where not.",
            LOOP,
        ),
        "gap_under_window": (
            "pads in the middle of the row use up its sliding window of {window}",
            "Under a window, keep the pads on the left.",
            PREFIX,
        ),
        "cache_dropped": (
            "the cache was dropped: only the new token is fed, and the model cannot see the {lost} before it",
            "Pass the cache that each pass returns to the next pass, with use_cache=True.",
            LOOP,
        ),
        "cache_reused": (
            "the cache is reused: it still holds {held} tokens of another batch",
            f"{NEW_CACHE} If they share a prefix, give each a copy.deepcopy of the prefix's cache.",
            PREFIX,
        ),
        "mutated_prefix": (
            "the prefix's cache is reused without a copy: it still holds {held} tokens of the batch before",
            "A pass appends to the cache that it is given. Give each batch a copy.deepcopy of it.",
            PREFIX,
        ),
        "fed_twice": (
            "the whole text is fed again, on top of a cache that already holds it",
            "With a cache, feed only the new token: input_ids[:, -1:].",
            LOOP,
        ),
        "cache_short": (
            "the cache lacks {lost} of the row's tokens",
            "Crop only what was rejected, and keep every other token that was fed.",
            CACHES,
        ),
        "cache_rows": ("the cache has {given} rows, and the batch {needed}", f"{TOGETHER} {NEW_CACHE}", STOPPING),
        "cache_mixed": (
            "the row attends to cached keys of another text",
            "Check which slots or rows of the cache it reads, and that no other row writes to them.",
            CACHES,
        ),
        "cache_changed": (
            "the cache hands back other keys and values than those that were put in",
            "Find what writes to the cache, or converts it, between passes. If it rounds them on purpose, it is lossy.",
            CACHES,
        ),
        "wrong_cache": ("the token was predicted for another text than the one in the cache", TOGETHER, STOPPING),
        "stale_drafts": (
            "rejected drafts stay in the cache ({stale} of them)",
            "After each check, take them out: cache.crop(-rejected).",
            DRAFTS,
        ),
        "training_mode": ("the model is in training mode, so dropout changes its logits", "Call model.eval().", LOOP),
        "differs": (
            "the logits differ from those of the row alone, for no reason that labkit has a name for",
            "The ids, mask and positions look right, so check the cache and the attention. "
            "A few models also mishandle pads or a static cache themselves: try one row, with use_cache=False.",
            DEBUGGING,
        ),
    }
)


@dataclass(frozen=True, repr=False)
class Problem:
    name: str
    pass_number: int  # the first that shows it
    rows: tuple[int, ...]  # of that pass's batch
    mistake: str
    fix: str
    lesson: str  # a notebook's file name
    effect: str  # on the logits
    passes: int  # how many show it
    harmless: bool  # it changed no logit of this model

    @property
    def row(self) -> int:
        return self.rows[0]

    @property
    def headline(self) -> str:
        return f"Pass {self.pass_number}, {numbered('row', self.rows)}: {self.mistake}."

    @property
    def lesson_path(self) -> str:
        """Its name, among the lessons or in a clone. Elsewhere, the path of the copy that ships with labkit."""
        with suppress(LabkitError):
            shipped = notebook_paths()[0].with_name(self.lesson)
            if not Path(self.lesson).is_file() and shipped.parents[1] != Path.cwd():
                return str(shipped)
        return self.lesson

    def __repr__(self) -> str:
        lines = [self.headline, self.effect, f"Fix: {self.fix}", f"Lesson: {self.lesson_path}"]
        return "\n  ".join(filter(None, lines))


def numbered(noun: str, numbers: Any, plural: str = "s") -> str:
    ordered = sorted(numbers)
    if len(ordered) == 1:
        return f"{noun} {ordered[0]}"
    if len(ordered) > 3 and ordered[-1] - ordered[0] == len(ordered) - 1:
        return f"{noun}{plural} {ordered[0]} to {ordered[-1]}"
    more = f" and {len(ordered) - 6} more" if len(ordered) > 6 else ""
    return f"{noun}{plural} {', '.join(map(str, ordered[:6]))}{more}"


def wording(finding: Finding) -> str:
    by_default = " (the model numbers the columns when it gets no position_ids)"
    return MISTAKES[finding.name][0].format(**finding.details) + (
        by_default if finding.details.get("by_default") else ""
    )


def gather(follower: Follower) -> list[Problem]:
    """One problem for each kind of mistake. What follows from a row's first mistake is not named again."""
    found: dict[str, list[tuple[Line, Finding]]] = defaultdict(list)
    causes: dict[int, set[str]] = {}  # by line: the mistakes that explain whatever is wrong with its row since
    for pass_ in follower.passes:
        for line in pass_.lines:
            inherited = causes.get(id(line.source), set())
            standing = [f for f in line.findings if f.certain or line.difference]
            # Rotary positions only use distances, so a shift of them all explains nothing.
            is_benign = follower.subject.rotary and line.shift is not None
            own = {f.name for f in standing if not (is_benign and f.name.startswith("positions"))}
            if line.difference and not own and not inherited:
                standing, own = [*standing, Finding("differs", {})], {"differs"}
            line.findings = tuple(f for f in standing if not inherited or f.name in inherited)
            if inherited or own:
                causes[id(line)] = inherited or own
            for finding in line.findings:
                found[finding.name].append((line, finding))
    return [_problem(follower, name, cases) for name, cases in found.items()]


def _problem(follower: Follower, name: str, cases: list[tuple[Line, Finding]]) -> Problem:
    first, finding = cases[0]
    _, fix, lesson = MISTAKES[name]
    lines = [line for line, each in cases if each.in_logits and line.drift is not None]
    changed = [line for line in lines if line.difference]
    parted = next((line for line in changed if line.difference and len(set(line.difference)) > 1), None)
    effect = ""
    if parted and parted.difference:
        theirs, alone = map(follower.subject.label, parted.difference)
        effect = f"In pass {parted.number}, row {parted.place} predicts {theirs}; alone it predicts {alone}."
    elif changed:
        effect = f"The likeliest tokens are the same so far, but log-probabilities move by {_most(changed)}."
    elif lines:
        effect = "The logits are still those of the row alone. On another model or input they may not be."
    rows = tuple(dict.fromkeys(line.place for line, _ in cases if line.number == first.number))
    passes = len({line.number for line, _ in cases})
    return Problem(name, first.number, rows, wording(finding), fix, lesson, effect, passes, bool(lines and not changed))


def _most(lines: list[Line]) -> str:
    return f"up to {max(line.drift or 0 for line in lines):.2g}"
