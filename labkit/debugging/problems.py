"""What each mistake is called, how it is mended, and which lesson explains it."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any

from labkit.debugging.records import Record, Suspicion
from labkit.debugging.tracker import Tracker
from labkit.errors import LabkitError
from labkit.foundation.files import notebook_paths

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
        "mask_too_long": (
            "the mask has {given} columns, and the cached and fed tokens need only {needed}",
            "Was the cache dropped? Pass it as you pass it to the model.",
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


def wording(suspicion: Suspicion) -> str:
    by_default = " (the model numbers the columns when it gets no position_ids)"
    return MISTAKES[suspicion.name][0].format(**suspicion.details) + (
        by_default if suspicion.details.get("by_default") else ""
    )


def gather(tracker: Tracker) -> list[Problem]:
    """One problem for each kind of mistake. What follows from a row's first mistake is not named again."""
    found: dict[str, list[tuple[Record, Suspicion]]] = defaultdict(list)
    causes: dict[int, set[str]] = {}  # by record: the mistakes that explain whatever is wrong with its row since
    for pass_ in tracker.passes:
        for record in pass_.records:
            inherited = causes.get(id(record.source), set())
            standing = [f for f in record.suspicions if f.certain or record.difference]
            # Rotary positions only use distances, so a shift of them all explains nothing.
            is_benign = tracker.facts.rotary and record.shift is not None
            own = {f.name for f in standing if not (is_benign and f.name.startswith("positions"))}
            if record.difference and not own and not inherited:
                standing, own = [*standing, Suspicion("differs", {})], {"differs"}
            record.suspicions = tuple(f for f in standing if not inherited or f.name in inherited)
            if inherited or own:
                causes[id(record)] = inherited or own
            for suspicion in record.suspicions:
                found[suspicion.name].append((record, suspicion))
    return [_problem(tracker, name, segments) for name, segments in found.items()]


def _problem(tracker: Tracker, name: str, segments: list[tuple[Record, Suspicion]]) -> Problem:
    first, suspicion = segments[0]
    _, fix, lesson = MISTAKES[name]
    lines = [record for record, each in segments if each.in_logits and record.drift is not None]
    changed = [record for record in lines if record.difference]
    parted = next((record for record in changed if record.difference and len(set(record.difference)) > 1), None)
    effect = ""
    if parted and parted.difference:
        label = tracker.facts.label
        theirs, alone = (repr(label(token)) if label(token) else f"token {token}" for token in parted.difference)
        effect = f"In pass {parted.number}, row {parted.place} predicts {theirs}; alone it predicts {alone}."
    elif changed:
        most = max(record.drift or 0 for record in changed)
        effect = f"The likeliest tokens are the same so far, but log-probabilities move by up to {most:.2g}."
    elif lines:
        effect = "The logits are still those of the row alone. On another model or input they may not be."
    rows = tuple(dict.fromkeys(record.place for record, _ in segments if record.number == first.number))
    passes = len({record.number for record, _ in segments})
    return Problem(
        name, first.number, rows, wording(suspicion), fix, lesson, effect, passes, bool(lines and not changed)
    )
