"""`labkit.quality`: feed given texts through the engine, and see what it predicts at each of their tokens."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from labkit.errors import LabkitError
from labkit.foundation.inputs.adapter import as_list, check_ids, encode_text, token_ids
from labkit.foundation.models import traits
from labkit.foundation.models.model import Model
from labkit.foundation.options import CHOOSING, OPTIONS, SPECULATION, Options, parse
from labkit.foundation.request.backend import adapter_for
from labkit.foundation.request.exactness import overflow
from labkit.foundation.request.generate import guarded
from labkit.foundation.request.job import Job, make_job
from labkit.foundation.request.parts import make_parts
from labkit.foundation.request.refusals import check_is_a_model
from labkit.foundation.results.quality import Quality
from labkit.textbook.loop import Engine
from labkit.textbook.passes import Pass
from labkit.textbook.row import Choice, Row, SamplePoint

PER_PASS = 120  # tokens that are scored at a time. Only their logits are ever held
IN_ORDER = {"max_rows": 1, "order": "first_come", "share_prefix": False, "eos_token_id": None, "stop": []}
IDLE = (
    *IN_ORDER,
    "sort",
    "arrivals",
    "prefix",
    "policy",
    *(name for name in OPTIONS if OPTIONS[name].group == SPECULATION),
)


def quality(
    model: Model, texts: Any, reference: Model | None = None, *, prompts: Any = None, **options: Any
) -> Quality:
    """How well `model` predicts `texts`, which are strings, chats or lists of ids, and how far from `reference`.

    Every token but a text's first is scored. With `prompts`, each text is the reply to its prompt, and all of it is
    scored. `options` are those of `generate`, and apply to `model` alone. docs/quantization.md has the details.
    """
    check_is_a_model(model)
    asked = parse(options)
    given = [name for name in options if getattr(asked, name) != getattr(Options, name)]
    if chooses := [name for name in given if OPTIONS[name].group == CHOOSING]:
        raise LabkitError(f"{chooses[0]} chooses tokens, and quality scores the given ones. Leave it out.")
    _check_reference(model, reference)
    prompts, replies = _split(model, as_list(texts), None if prompts is None else as_list(prompts))
    for each in filter(None, (model, reference)):
        for index, reply in enumerate(replies):
            check_ids(each, reply, f"Text {index}")
    settled = IN_ORDER | {"max_new_tokens": [len(reply) for reply in replies]}
    own = {name: options[name] for name in given if name not in IDLE}

    def work() -> Quality:
        job = make_job(model, prompts, parse(own | settled))
        report = Quality(lossy=job.lossy, notes=job.notes)
        report.notes += [f"Texts are scored one at a time, so {name} does nothing." for name in given if name in IDLE]
        chunks = [_predictions(job, replies)]
        if reference is not None:
            same_input = {name: own[name] for name in ("language", "task") if name in own}
            chunks.append(_predictions(make_job(reference, prompts, parse(same_input | settled)), replies))
        for chunk in zip(*chunks, strict=True):
            _add(report, chunk[0][0], *(logprobs for _, logprobs in chunk))
        return report

    try:
        return guarded(work)
    except LabkitError as error:  # the engine takes a text for a reply, whose length a caller could limit
        advice = str(error).replace("lower max_new_tokens", "split the text").replace("new ones", "more to be scored")
        raise LabkitError(advice) from error.__cause__


def _check_reference(model: Model, reference: Any) -> None:
    if reference is None:
        return
    if not isinstance(reference, Model):
        raise LabkitError(f"reference must be a labkit.Model, not {reference!r:.80}.")
    if model.tokenizer and reference.tokenizer:
        differ = model.vocabulary_hash != reference.vocabulary_hash
    else:
        differ = model.logits_size != reference.logits_size
    if differ or adapter_for(model).cross_attends != adapter_for(reference).cross_attends:
        raise LabkitError(
            f"{model.name} and {reference.name} have different vocabularies or kinds of input, so their predictions "
            "cannot be compared. Take a reference of the same family."
        )


def _split(model: Model, texts: list[Any], prompts: list[Any] | None) -> tuple[list[Any], list[list[int]]]:
    """What is only read, and the ids that are scored."""
    if not texts:
        raise LabkitError("There are no texts to score.")
    if prompts is not None:
        if len(prompts) != len(texts):
            raise LabkitError(f"There are {len(prompts)} prompts for {len(texts)} texts. Give one for each.")
        return prompts, [_reply_ids(model, text, f"Text {index}") for index, text in enumerate(texts)]
    if adapter_for(model).cross_attends:
        raise LabkitError(f"{model.name} writes only in reply to something. Give that as prompts, one for each text.")
    rows = [token_ids(model, text, f"Text {index}", reply=False) for index, text in enumerate(texts)]
    limit, why = traits.context_limit(model.config)
    for index, ids in enumerate(rows):
        if len(ids) < 2:
            raise LabkitError(f"Text {index} has one token, and the first is never scored. Give a longer text.")
        if len(ids) - 1 > (limit or math.inf):
            raise LabkitError(f"Text {index} has {len(ids):,} tokens, past {why} ({limit:,}). Split it.")
    return [ids[:1] for ids in rows], [ids[1:] for ids in rows]


def _reply_ids(model: Model, text: Any, name: str) -> list[int]:
    if isinstance(text, str):  # a reply gets no start token
        return encode_text(model, text, name, rendered=True)
    return token_ids(model, text, name, reply=False)


class Reading(Engine):
    """Each row is made to say its given reply. The coming tokens are fed as a draft that is always accepted."""

    def __init__(self, job: Job, replies: list[list[int]]) -> None:
        super().__init__(make_parts(job))
        self.replies, self.model = replies, job.model
        self.logprobs: list[torch.Tensor] = []  # each [points, vocabulary], until they are collected

    def plan_drafts(self) -> None:
        for row in self.scheduler.running:
            if row.unfed == 1 and not self.model.is_recurrent:  # a state takes no draft
                in_this_chunk = min(PER_PASS - len(row.output) % PER_PASS, row.limit - len(row.output))
                row.draft_length = in_this_chunk - 1

    def propose(self, rows: list[Row]) -> list[Pass]:
        for row in rows:
            row.draft = self.replies[row.index][len(row.output) : len(row.output) + row.draft_length]
        return []

    def choose(self, points: list[SamplePoint], logits: torch.Tensor) -> list[Choice]:
        if points:
            self.logprobs.append(logits.float().log_softmax(-1))
            if self.logprobs[-1].isnan().any():
                raise overflow(self.model)
        return [Choice(self.replies[row.index][len(row.output) + drafted], 0.0) for row, drafted in points]


def _predictions(job: Job, replies: list[list[int]]) -> Iterator[tuple[list[int], torch.Tensor]]:
    """Up to PER_PASS tokens of a reply at a time, with the log-probabilities [tokens, vocabulary] before each."""
    engine = Reading(job, replies)
    for reply in replies:
        for first in range(0, len(reply), PER_PASS):
            tokens = reply[first : first + PER_PASS]
            while sum(map(len, engine.logprobs)) < len(tokens):
                engine.step()
            logprobs, engine.logprobs = torch.cat(engine.logprobs), []
            engine.target.trace.clear()
            yield tokens, logprobs


def _add(report: Quality, tokens: list[int], own: torch.Tensor, theirs: torch.Tensor | None = None) -> None:
    """own and theirs are log-probabilities [tokens, vocabulary]."""
    places = range(len(tokens))
    report.logprobs += own[places, tokens].tolist()
    if theirs is None:
        return
    # Two models with one tokenizer can still round their tables up to different sizes.
    size = min(own.shape[1], theirs.shape[1])
    own, theirs = own[:, :size], theirs[:, :size].to(own.device)
    report.reference_logprobs += theirs[places, tokens].tolist()
    divergence = (theirs - own).mul_(theirs.exp()).nan_to_num_(0, math.inf).sum(-1)  # NaN: a token that both ban
    report.divergences += divergence.clamp(min=0).tolist()
    report.agreements += (own.argmax(-1) == theirs.argmax(-1)).tolist()
