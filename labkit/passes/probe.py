"""Which layouts are exact for a model? Try each on two short rows, and compare with each row alone.

Users bring models that we never saw, so a list of names would not do.
"""

from dataclasses import dataclass, field
from typing import Any

import torch

from labkit.caches.dynamic import DynamicStore
from labkit.devices import is_out_of_memory, put
from labkit.errors import LabkitError
from labkit.models.model import Model
from labkit.passes.encoder import CrossAttention
from labkit.passes.runner import Runner
from labkit.results.trace import Feed

PREFIX = 2
RAGGED = ((2, 2), (1, 4), (1, 1))  # tokens that the two rows feed in each pass
EVEN = ((3, 3), (2, 2), (1, 1))
BROKEN = {torch.float32: 2e-2, torch.float64: 2e-2}  # beyond this share of the largest logit, it is not rounding


@dataclass
class Probe:
    model: Model
    problems: dict[tuple[str, bool], str | None] = field(default_factory=dict)
    needs_4d: bool = False
    noise: float = 0.0  # how far the plainest cached run is from the uncached one
    layer_shapes: list[tuple[int, ...]] = field(default_factory=list)  # per layer: key heads, head_dim
    bytes_per_token: int = 0
    alone: list[torch.Tensor] = field(default_factory=list)
    states: dict[int, torch.Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        size = self.model._vocabulary_size
        self.rows = [[(size // 3 + 7 * i + 11 * row * (i >= PREFIX)) % size for i in range(7)] for row in (0, 1)]
        problem = self._check("equal_length", mask_4d=False)
        if not self.model._window and (problem or self.problem("padded")):  # some models misread a 2D mask
            self.needs_4d = self.problem("padded", mask_4d=True) is None
            problem = None if self.needs_4d else problem
        if problem:
            raise LabkitError(
                f"{self.model.name} cannot be run exactly: {problem}. labkit needs a causal decoder with an "
                "ordinary KV cache; state-space, recurrent and hybrid models have none."
            )

    def problem(self, layout: str, mask_4d: bool = False) -> str | None:
        """Why the layout is not exact, or None if it is."""
        key = (layout, mask_4d or self.needs_4d)
        if key not in self.problems:
            self.problems[key] = self._check(*key)
        return self.problems[key]

    def _check(self, layout: str, mask_4d: bool) -> str | None:
        if layout == "packed" and (self.model._cross_attends or "position_ids" not in self.model._arguments):
            return "it has cross-attention" if self.model._cross_attends else "it takes no position_ids"
        try:
            error = self._error(layout, mask_4d)
        except Exception as failure:  # whatever the model raises, it cannot run this way
            if is_out_of_memory(failure):
                raise
            return (
                str(failure) if isinstance(failure, NotImplementedError) else f"it fails with {type(failure).__name__}"
            )
        if layout == "equal_length" and not self.problems:
            allowed = BROKEN.get(self.model.dtype, 0.2)
            self.noise = error if error <= allowed else 0.0
        else:
            allowed = max(8 * self.noise, 2e-5, 8 * torch.finfo(self.model.dtype).eps)
        return None if error <= allowed else "its logits change"

    def _error(self, layout: str, mask_4d: bool) -> float:
        self.alone = self.alone or [self._uncached(row) for row in (0, 1)]
        store = DynamicStore(self.model.device)
        cross = CrossAttention(self.states) if self.states else None
        runner = Runner(self.model, store, layout, prefix_length=PREFIX, mask_4d=mask_4d, cross=cross)
        lanes, errors = [store.open(row) for row in (0, 1)], []
        for number, counts in enumerate(EVEN if layout == "equal_length" else RAGGED):
            runner.prefix_length = PREFIX if number else 0
            feeds = [Feed(r, self.rows[r], 7, len(lanes[r]), count, logits=count) for r, count in enumerate(counts)]
            expected = torch.cat([self.alone[feed.row][feed.start : feed.end] for feed in feeds])

            def worst(logits: torch.Tensor, expected: torch.Tensor = expected) -> torch.Tensor:
                return ((logits.float() - expected).abs().max() / expected.abs().max()).nan_to_num(1.0).view(1, 1)

            errors.append(runner.run(feeds, lanes, worst)[0][0])
        if not store.pools:
            raise NotImplementedError("it keeps no keys and values")
        if not self.layer_shapes:
            self.layer_shapes = [tuple(store.pools[layer][0].shape[1:]) for layer in sorted(store.pools)]
            self.bytes_per_token = store.nbytes // store.capacity
        return max(errors)

    def _uncached(self, row: int) -> torch.Tensor:
        model = self.model
        inputs: dict[str, Any] = {}
        if model._cross_attends:
            size = model._config.d_model if hasattr(model._config, "d_model") else model._config.hidden_size
            waves = torch.arange(3 * size, device=model.device).mul(1.0 + row).sin()
            self.states[row] = waves.view(3, size).to(model.dtype)
            inputs["encoder_outputs"] = (self.states[row][None],)
        name = "decoder_input_ids" if "decoder_input_ids" in model._arguments and inputs else "input_ids"
        inputs[name] = put([self.rows[row]], model.device)
        inputs[name.replace("input_ids", "attention_mask")] = torch.ones_like(inputs[name])
        with model._borrowed({}):
            return model.hf(**inputs, use_cache=False, return_dict=True).logits[0].float().to(model.device)


def probe(model: Model) -> Probe:
    """The model's probe, made on first use. Its passes also warm the model up before any clock starts."""
    key = (model.dtype, model.device, model.attention, tuple(model._windows))
    if key not in model._probes:
        model._probes[key] = Probe(model)
    return model._probes[key]
