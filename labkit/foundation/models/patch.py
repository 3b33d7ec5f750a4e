"""For the length of one pass, a user's model runs without dropout, on our kernels and with our attention."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface

from labkit.foundation.models.fingerprint import MODEL_LOCK
from labkit.foundation.models.model import Model
from labkit.foundation.quantization.layers import QuantizedLayer
from labkit.foundation.quantization.storage import Storage

Forwards = Mapping[nn.Module, Callable[..., Any]]
PACKED = "labkit_packed"
IS_PATCHED = ContextVar("is_patched", default=False)  # so labkit.watch can tell our calls from those of a user's loop


class Patch:
    """Callbacks between passes see the model as its owner left it, and threads take turns."""

    def __init__(self, model: Model) -> None:
        self.config = model.config
        # Every pass looks at these, so those that are known to have no training mode are left out.
        self.modules = [each for each in model.hf.modules() if not isinstance(each, QuantizedLayer | Storage)]
        self.device_type = model.device.type

    @contextmanager
    def applied(self, forwards: Forwards = MappingProxyType({}), attention: str | None = None) -> Iterator[None]:
        # Autocast would round to 16 bits behind the back of a run that calls itself exact.
        with MODEL_LOCK, torch.autocast(self.device_type, enabled=False), self._backends():
            own_attention = self.config._attn_implementation_internal
            training = [module for module in self.modules if module.training]

            was_patched = IS_PATCHED.get()
            # A checkpoint saved in training may ask for these, and compute a loss from them that takes no cache.
            outputs = [name for name in ("output_router_logits",) if vars(self.config).get(name)]

            def restore() -> None:
                IS_PATCHED.set(was_patched)
                self.config._attn_implementation_internal = own_attention
                vars(self.config).update(dict.fromkeys(outputs, True))
                for module in training:
                    module.training = True

            try:
                IS_PATCHED.set(True)
                self.config._attn_implementation_internal = attention or own_attention
                vars(self.config).update(dict.fromkeys(outputs, False))
                for module in training:
                    module.training = False
                with standing_in(forwards):
                    yield
            finally:
                _finish(restore)

    def _backends(self) -> AbstractContextManager[Any]:
        """On an H100, torch prefers cuDNN's attention, which takes tens of milliseconds to plan each new shape."""
        if self.device_type != "cuda":
            return nullcontext()
        return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


@contextmanager
def standing_in(forwards: Forwards) -> Iterator[None]:
    def restore() -> None:
        for module in forwards:
            vars(module).pop("forward", None)

    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        _finish(restore)


def _finish(restore: Callable[[], None]) -> None:
    try:
        restore()
    except KeyboardInterrupt:
        restore()
        raise


def _packed_attention(
    module: Any, query: torch.Tensor, *_: Any, packed: Any = None, scaling: float | None = None, **extra: Any
) -> tuple[torch.Tensor, None]:
    """What the model calls. The layout's attention arrives as a forward argument; the keys are already stored."""
    if packed is None:
        raise NotImplementedError("its layers do not hand arguments on to attention")
    if any(extra.get(name) is not None for name in ("position_bias", "s_aux", "alibi")):
        raise NotImplementedError("its attention adds a bias")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return packed(module.layer_idx, query, scale, extra.get("softcap")).contiguous(), None


AttentionInterface.register(PACKED, _packed_attention)
