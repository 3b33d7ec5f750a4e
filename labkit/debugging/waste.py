"""The work that a watched loop did not need, and the call of `labkit.generate` that leaves it out."""

from dataclasses import dataclass
from typing import Any

from labkit.debugging.alone import SIXTEEN_BITS
from labkit.debugging.calls import ModelFacts
from labkit.debugging.records import Record
from labkit.debugging.tracker import Tracker
from labkit.foundation.models.model import Model
from labkit.foundation.request.generation_config import PROCESSED, settings_of

LONGEST_CALL = 400  # characters that are printed
SHORTEST_PREFIX = 4  # tokens; prompts that share fewer do so by chance


@dataclass(frozen=True, repr=False)
class Waste:
    """Work that a loop did not need, as counts of tokens, and the call that leaves it out."""

    computed: int = 0
    pads: int = 0
    finished: int = 0  # fed to rows after their end
    prefix: int = 0  # of a prompt, and computed before for another
    uncached: int = 0  # computed before for the same row
    call: str = ""

    @property
    def total(self) -> int:
        return self.pads + self.finished + self.prefix + self.uncached

    def __repr__(self) -> str:
        if not self.total:
            return "No waste: no pads, no finished rows, no prefix computed again."
        kinds = {
            "on pads": self.pads,
            "on finished rows": self.finished,
            "on a prefix computed again": self.prefix,
            "for want of a cache": self.uncached,
        }
        parts = ", ".join(f"{count:,} {kind}" for kind, count in kinds.items() if count)
        share = f"{self.total:,} of {self.computed:,} tokens ({self.total / self.computed:.0%})"
        call = self.call if len(self.call) <= LONGEST_CALL else "run the code in .waste.call"
        return f"Waste: {share}: {parts}." + (f"\n  To avoid it: {call}" if call else "")


def measure(tracker: Tracker, spelling: str) -> Waste:
    """Without the `spelling` of the model, there is no call."""
    pads = finished = prefix = uncached = 0
    for pass_ in tracker.passes:
        pads += pass_.pad_tokens
        for record in pass_.records:
            if record.wasted:
                finished += record.count
            elif record.steps and not record.start:
                uncached += record.count - 1
            elif not record.steps and record.repeated >= SHORTEST_PREFIX:
                prefix += min(record.repeated, record.count - 1)  # a prompt's last token is fed for its logits
    call = _the_same_by_labkit(tracker, spelling) if spelling else ""
    return Waste(sum(pass_.tokens_computed for pass_ in tracker.passes), pads, finished, prefix, uncached, call)


def spelled(facts: ModelFacts, variables: dict[str, Any]) -> str:
    """The model as a `labkit.Model`, in the names that the caller has for it. Empty if there are none."""
    names = {id(value): name for name, value in variables.items() if not name.startswith("_")}
    hf, tokenizer = facts.model.hf, facts.model.tokenizer
    for model in variables.values():
        if type(model) is Model and id(model) in names and model.hf is hf and tokenizer in (None, model.tokenizer):
            return names[id(model)]
    parts = [names.get(id(part)) for part in (hf, tokenizer) if part is not None]
    return f"labkit.Model({', '.join(map(str, parts))})" if all(parts) else ""


def _the_same_by_labkit(tracker: Tracker, spelling: str) -> str:
    """Empty unless it would give the loop's replies: each row must have been greedy from its prompt to its end."""
    model, records = tracker.facts.model, [record for record in tracker.records if not record.wasted]
    continued = {record.before for record in records}
    ends = sorted((record for record in records if record not in continued), key=lambda each: (each.batch, each.row))
    is_greedy = all(record.rank == 0 and record.end - record.continued == 1 for record in records if record.steps)

    def is_a_reply(end: Record) -> bool:
        return bool(end.steps or end.best(end.end) in model.eos_ids) and min(end.text) >= 0

    settings = settings_of(model)
    has_processors = any(PROCESSED.match(name) or name in ("repetition_penalty", "stop_strings") for name in settings)
    is_rounded = any(pass_.rounding > SIXTEEN_BITS for pass_ in tracker.passes)  # then the batch can change a token
    if not is_greedy or has_processors or is_rounded or not all(map(is_a_reply, ends)):
        return ""
    # A row's last token is the one that it would be fed next, unless it has been fed a stop of the loop's own.
    stops = {
        each.before.chosen
        for each in tracker.records
        if each.wasted and each.rank and each.before and not each.before.wasted
    }
    replies = [end.text[end.prompt_length :] + end.top(end.end)[: end.chosen not in stops] for end in ends]
    prompts: list[Any] = [end.text[: end.prompt_length] for end in ends]
    if (
        model.tokenizer
        and [model.tokenizer(text).input_ids for text in model.tokenizer.batch_decode(prompts)] == prompts
    ):
        prompts = model.tokenizer.batch_decode(prompts)
    limits, longest = list(map(len, replies)), max(map(len, replies))
    stop_alike = all(len(reply) == longest or reply[-1] in model.eos_ids for reply in replies)
    options = f"max_new_tokens={longest if stop_alike else limits}"
    options += ", eos_token_id=None" if any(token in model.eos_ids for reply in replies for token in reply[:-1]) else ""
    return f"labkit.generate({spelling}, {prompts}, {options})"
