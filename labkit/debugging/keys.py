"""A fingerprint of each key in a cache. It survives copying, tiling and cropping, so it says whose key it is."""

from typing import Any

import numpy as np
import torch

EMPTY = 0  # the print of a slot that holds zeros
GONE = 1  # stands for a column that the cache did not show, as when a window has passed it
NUMBERS = 16  # of a key, and as many of its value
WEIGHTS = np.random.default_rng(0).integers(1 << 62, size=2 * NUMBERS) * 2 + 1

KeysValues = tuple[torch.Tensor, torch.Tensor]


def prints(keys: torch.Tensor, values: torch.Tensor) -> np.ndarray:
    """[rows, heads, columns, head_dim] -> [rows, columns]. Integer sums are the same in any order, on any device."""
    numbers = torch.cat([states.detach()[:, -1, :, :NUMBERS].float() for states in (keys, values)], dim=-1)
    bits = (numbers + 0.0).cpu().contiguous().numpy().view(np.int32)  # adding makes -0.0 into 0.0
    return bits.astype(np.int64) @ WEIGHTS[: bits.shape[-1]]


class Tap:
    """For one pass, it overhears what one layer hands to the cache, and what it gets back to attend to."""

    def __init__(self, cache: Any, layer: int) -> None:
        self.cache, self.layer = cache, layer
        self.written: KeysValues | None = None
        self.read: KeysValues | None = None
        self.is_on = hasattr(cache, "update") and hasattr(cache, "__dict__")
        if self.is_on:
            self.update, self.own = cache.update, vars(cache).get("update")
            vars(cache)["update"] = self

    def __call__(self, keys: Any, values: Any, *args: Any, **kwargs: Any) -> Any:
        read = self.update(keys, values, *args, **kwargs)
        if (args[0] if args else kwargs.get("layer_idx")) == self.layer:
            self.written, self.read = (keys, values), read
        return read

    def remove(self) -> None:
        """Two watches may tap one cache, and finish in either order."""
        self.is_on = False
        while isinstance(top := getattr(self.cache, "update", None), Tap) and not top.is_on:
            del vars(self.cache)["update"]
            if top.own is not None:
                vars(self.cache)["update"] = top.own

    def heard(self, returned_cache: Any, fed: int) -> tuple[np.ndarray | None, np.ndarray | None]:
        """The prints that were written [rows, fed], and read [rows, keys]."""
        if self.written is not None:
            return _if_possible(self.written), _if_possible(self.read)
        layers = getattr(returned_cache, "layers", ())
        if self.cache is not None or len(layers) <= self.layer:
            return None, None
        kept = _if_possible([getattr(layers[self.layer], name, None) for name in ("keys", "values")])
        if kept is None or kept.shape[1] > fed:
            return None, None
        kept = np.pad(kept, ((0, 0), (fed - kept.shape[1], 0)), constant_values=GONE)  # the model made this cache
        return kept, kept


def _if_possible(pair: Any) -> np.ndarray | None:
    is_pair = isinstance(pair, tuple | list) and len(pair) == 2
    return prints(*pair) if is_pair and all(getattr(each, "ndim", 0) == 4 for each in pair) else None
