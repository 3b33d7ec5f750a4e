"""Which suspicion explains a difference? The row's passes are made again, with some of their inputs put right."""

from collections import defaultdict
from contextlib import suppress

import numpy as np
from transformers import DynamicCache, StaticCache

from labkit.debugging.alone import COMPARED, Alone, drift_of, tolerance
from labkit.debugging.problems import MISTAKES, Problem, wording
from labkit.debugging.records import Record, RecordedInputs, Suspicion
from labkit.debugging.tracker import Tracker

Sighting = tuple[Record, Suspicion]


def gather(tracker: Tracker) -> list[Problem]:
    """One for each kind of mistake, the harmless ones last. What follows from a row's first mistake is not named."""
    sightings: dict[str, list[Sighting]] = defaultdict(list)
    damaged: dict[str, list[Record]] = defaultdict(list)  # the records that each has spoilt
    causes: dict[Record | None, set[str]] = defaultdict(set)  # of whatever is wrong with the record's row
    cleared: dict[Record | None, set[str]] = defaultdict(set)  # seen in its row while the logits were right
    tried: dict[tuple[int, frozenset[str]], tuple[set[str], Suspicion | None]] = {}  # rows of a pass fail alike
    for record in tracker.records:
        inherited = causes[record.source]
        standing = [each for each in record.suspicions if each.certain or record.difference]
        if record.has("wrong_cache") and not inherited:  # no mask or position fits another row's cache
            standing = [each for each in standing if not each.in_logits]
        names = frozenset(each.name for each in standing if each.in_logits)
        guilty = inherited or {each.name for each in standing if not each.in_logits}
        if inherited:
            standing = [each for each in standing if each.name in inherited]
        elif record.difference and (names or not guilty):
            if (key := (record.number, names)) not in tried:
                tried[key] = _explain(tracker, record, names, cleared[record.source])
            guilty, more = guilty | tried[key][0], tried[key][1]
            standing += [more] if more else []
        elif record.drift is None:  # there are no logits to clear them by
            guilty |= names - cleared[record.source]
        record.suspicions = tuple(standing)
        causes[record], cleared[record] = guilty, cleared[record.source] | (names - guilty)
        for suspicion in standing:
            sightings[suspicion.name].append((record, suspicion))
        for name in guilty:
            damaged[name].append(record)
    problems = [_problem(tracker, name, each, damaged[name]) for name, each in sightings.items()]
    return sorted(problems, key=lambda problem: (problem.harmless, problem.pass_number))


def _explain(
    tracker: Tracker, record: Record, names: frozenset[str], cleared: set[str]
) -> tuple[set[str], Suspicion | None]:
    """The names that are guilty of a row's first difference, and a finding of its own if none is."""
    with suppress(Exception):  # whatever the model raises, the passes cannot be made again
        if _is_as_seen(tracker, record):
            if not names and not _is_as_alone(tracker, record, positions=False, mask=False):
                pads = "a cache" if RecordedInputs.of(record).held.all() else "pads"
                what = "a static cache" if tracker.passes[record.number].static_slots else pads
                return {"model_at_fault"}, Suspicion("model_at_fault", {"what": what})
            of_positions = {name for name in names if name.startswith("positions")}
            if names - of_positions and _is_as_alone(tracker, record, positions=True, mask=False):
                return set(names - of_positions), None
            if of_positions and _is_as_alone(tracker, record, positions=False, mask=True):
                return of_positions, None
            cleared = set()
    if new := set(names - cleared):
        return new, None
    return {"differs"}, Suspicion("differs", {})


def _is_as_seen(tracker: Tracker, record: Record) -> bool:
    assert record.predictions
    again = _again(tracker, record, positions=True, mask=True)
    drifts = (drift_of(record.predictions, place, logprobs) for place, logprobs in enumerate(again))
    return max(drifts) <= tolerance(tracker.passes[record.number])


def _is_as_alone(tracker: Tracker, record: Record, positions: bool, mask: bool) -> bool:
    assert record.predictions
    pass_, wanted = tracker.passes[record.number], [length - 1 for length in record.predictions.lengths]
    alone = np.stack([each for _, each in Alone(tracker.facts, pass_.headless).logprobs(record.text[:], wanted)])
    likely = record.predictions.tokens[: len(alone), :COMPARED].astype(int)
    return np.abs(np.take_along_axis(_again(tracker, record, positions, mask) - alone, likely, 1)).max() <= tolerance(
        pass_
    )


def _again(tracker: Tracker, record: Record, positions: bool, mask: bool) -> np.ndarray:
    """Its row's passes on a new cache, with the loop's `positions` and `mask`, or else with the right ones."""
    chain, facts, last = [record], tracker.facts, tracker.passes[record.number]
    while chain[0].start and chain[0].before:
        chain.insert(0, chain[0].before)
    config, alone, own = facts.model.hf.config, Alone(facts, last.headless), list[int]()
    cache = StaticCache(config, last.static_slots) if last.static_slots else DynamicCache(config=config)
    for each in chain:
        inputs, pass_ = RecordedInputs.of(each), tracker.passes[each.number]
        own += inputs.real.tolist()
        places = inputs.positions if positions else np.maximum(each.start + inputs.real.cumsum() - 1, 0)
        cells = np.flatnonzero(inputs.real)[-max(each.logits, 1) :].tolist()
        shown = inputs.mask[: pass_.mask_width].tolist() if mask else own
        logprobs = alone.run(inputs.ids(each), shown, places.tolist() if pass_.takes_positions else None, cache, cells)
    return logprobs


def _problem(tracker: Tracker, name: str, sightings: list[Sighting], damaged: list[Record]) -> Problem:
    first, suspicion = sightings[0]
    changed = [record for record in damaged if record.difference]
    parted = next((record for record in changed if len(set(record.difference or ())) > 1), None)
    was_compared = any(record.drift is not None for record in (*damaged, *(record for record, _ in sightings)))
    harmless = suspicion.in_logits and was_compared and not changed
    effect = suspicion.details.get("effect", "")
    if parted and parted.difference and suspicion.in_logits:
        theirs, alone = map(tracker.facts.quoted, parted.difference)
        effect = f"In pass {parted.number}, row {parted.place} predicts {theirs}; alone it predicts {alone}."
    elif changed and suspicion.in_logits:
        effect = f"Log-probabilities move by up to {max(record.drift or 0 for record in changed):.2g}."
    elif harmless:
        effect = "This changes no logit here. On another model or input it may."
    rows = tuple(dict.fromkeys(record.place for record, _ in sightings if record.number == first.number))
    passes, (_, fix, lesson) = len({record.number for record, _ in sightings}), MISTAKES[name]
    return Problem(
        name,
        first.number,
        rows,
        wording(suspicion),
        fix.format(**suspicion.details),
        lesson,
        effect,
        passes,
        harmless,
        bool(parted),
    )
