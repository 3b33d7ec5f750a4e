"""Everything that a run needs, made before its clock starts. Bad input is refused before the model does any work."""

from typing import Any

import torch

from labkit.caches.dynamic import DynamicStore, NoStore
from labkit.caches.paged import PagedStore
from labkit.caches.quantized import QuantizedStore
from labkit.caches.static import StaticStore
from labkit.caches.store import Store
from labkit.engine import decisions, drafts, schedules, sharing, stored_prefix
from labkit.engine.intake import make_rows
from labkit.engine.options import Options
from labkit.engine.prompts import read_prompts
from labkit.engine.row import Row
from labkit.engine.sampling import Sampler
from labkit.engine.scheduler import plan_waves
from labkit.engine.sources import Listener, Sources
from labkit.engine.speech import Speech
from labkit.errors import LabkitError
from labkit.models.model import Model
from labkit.passes.encoder import CrossAttention, same_encoder
from labkit.passes.probe import probe
from labkit.passes.runner import Recorder, Runner

WORTH_SHARING = 4  # tokens; a shorter prefix does not pay for its extra pass


class Setup:
    def __init__(self, model: Model, prompts: Any, options: Options) -> None:
        if not isinstance(model, Model):
            raise LabkitError("The first argument must be a labkit.Model: use labkit.load or labkit.Model(hf_model).")
        for each in (model, options.draft):
            if isinstance(each, Model):
                each._refresh()
        decisions.check_model(model, options)
        self.model, self.options, self.remarks, self.recorder = model, options, decisions.Remarks(), Recorder()
        self.inputs = read_prompts(model, prompts)
        self.speech = Speech(model, options) if model._hears else None
        self.rows = make_rows(model, self.inputs, options, self.speech)
        self.beams: list[list[Row]] = [[] for _ in self.rows]
        live = [row for row in self.rows if row.limit]
        if live:
            decisions.check_sizes(model, live, options)
            decisions.check_gap(model, live, options)
        decisions.decide(model, options, any(row.temperature for row in live), self.remarks)
        self._share(live)
        self.waves = plan_waves(live, options, self.prefix_length)
        self.sampler = Sampler(options, [self.speech.suppress] if self.speech else [])
        self.runner = self._make_target()
        self.sources = Sources(self.inputs, [Listener(self.runner, model, self.runner.kernels)] * model._cross_attends)
        self.drafter, self.schedule = self._make_drafter(), self._make_schedule()

    def _share(self, rows: list[Row]) -> None:
        o = self.options
        # A decoder's keys depend on its own row's encoder states, so equal tokens are not equal keys.
        possible = o.cache != "none" and not self.model._cross_attends
        if o.share_prefix and not possible:
            self.remarks.notes.append("An encoder-decoder's rows have no keys in common, so nothing is shared.")
        common = sharing.shared_length(rows) if possible else 0
        self.stored_length = stored_prefix.usable_length(self.model, o.prefix, rows, self.remarks) if o.prefix else 0
        if o.share_prefix is None:
            o.share_prefix = bool(o.prefix) or o.cache == "paged" or common >= WORTH_SHARING
        o.share_prefix = o.share_prefix and possible
        self.prefix_length = max(common, self.stored_length) if o.share_prefix else 0
        self.root = sharing.share(rows, self.prefix_length)
        if o.share_prefix and o.cache == "paged" and o.layout != "equal_length":
            sharing.share_deeper(rows, self.root)

    def _make_store(self, model: Model, cache: str | None) -> Store:
        o, device = self.options, model.device
        if cache == "static":
            slots = max((wave.places * o.num_beams * wave.lane_width for wave in self.waves), default=0)
            return StaticStore(device, self.prefix_length, slots)
        if cache == "paged":
            return PagedStore(device, o.block_size)
        if cache == "quantized":
            return QuantizedStore(device, model.dtype, o.cache_bits)
        if cache == "sliding":
            return DynamicStore(device, [o.window or window for window in model._windows], o.sink_tokens)
        return NoStore(device) if cache == "none" else DynamicStore(device)

    def _make_runner(self, model: Model, role: str, layout: str, cache: str | None) -> Runner:
        return Runner(
            model,
            self._make_store(model, cache),
            layout,
            self.recorder,
            role,
            self.prefix_length,
            kernels=model._kernels.choose(self.options.kernel),
            mask_4d=probe(model).needs_4d,
            cross=CrossAttention({}) if model._cross_attends else None,
        )

    def _make_target(self) -> Runner:
        o = self.options
        runner = self._make_runner(self.model, "target", str(o.layout), o.cache)
        runner.forced_window, runner.sinks, runner.map_memory = o.window, o.sink_tokens, o.map_memory
        runner.mask_4d |= bool(o.window)
        if o.compile:
            if problem := probe(self.model).problem("padded"):
                raise LabkitError(f"compile pads to a fixed shape, which {self.model.name} cannot take: {problem}.")
            runner.compiled = torch.compile(self.model.hf.forward)
            runner.compiled_columns = self.prefix_length + max((wave.lane_width for wave in self.waves), default=0)
        return runner

    def _make_drafter(self) -> drafts.Drafter:
        o, draft = self.options, self.options.draft
        if draft is None:
            return drafts.Drafter()
        if not isinstance(draft, Model):
            return drafts.Lookup() if draft == "lookup" else drafts.FunctionDrafter(draft, self.model._vocabulary_size)
        layout = decisions.choose_layout(draft, None, False, decisions.Remarks())
        runner = self._make_runner(draft, "draft", layout, "dynamic" if o.cache == "dynamic" else "static")
        if draft._cross_attends:
            alone = not draft.hf.config.is_encoder_decoder
            if o.share_encoder and (alone or same_encoder(self.model, draft)):
                self.remarks.notes.append("The draft reuses the output of the target's encoder.")
                self.sources.listeners.append(Listener(runner, None, []))
            else:
                owner = self.runner if alone else runner
                self.sources.listeners.append(Listener(runner, owner.model, owner.kernels))
        return drafts.ModelDrafter(runner, self.sampler, o, self.model.hf.get_output_embeddings().weight.shape[0])

    def _make_schedule(self) -> schedules.Constant:
        o = self.options
        if o.draft_schedule == "adaptive":
            cost = _decoder_size(o.draft) / _decoder_size(self.model) if isinstance(o.draft, Model) else 0.0
            return schedules.Adaptive(o.draft_tokens or 0, cost)
        return (schedules.Heuristic if o.draft_schedule == "heuristic" else schedules.Constant)(o.draft_tokens or 0)


def _decoder_size(model: Model) -> int:
    return (model.hf.get_decoder() if model._cross_attends else model.hf).num_parameters()
