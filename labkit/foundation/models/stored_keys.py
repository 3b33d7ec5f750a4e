"""Keys and values that were computed elsewhere, put straight into a lane."""

import torch

from labkit.textbook.caches.store import Store
from labkit.textbook.device import put
from labkit.textbook.row import Row

Layers = dict[int, list[torch.Tensor]]  # keys and values [tokens, heads, head_dim]


def load_keys(store: Store, row: Row, layers: Layers, end: int) -> bool:
    """Put keys and values [tokens, heads, head_dim] into the row's lane, for its next tokens up to `end`."""
    lane, pool = row.lane, store.pools["target"]
    if store.cost(lane, end - len(lane)) > store.room:  # then the scheduler has them computed, as memory allows
        return False
    store.extend(lane, end - len(lane))
    slots = put(lane.slots[lane.cached : end], pool.device)
    for layer, (keys, values) in layers.items():
        pool.write(layer, slots, keys, values)
    lane.cached = end
    row.shared = max(row.shared, min(end, row.prompt_length))
    return True
