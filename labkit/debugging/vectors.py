"""Ids for a model's input vectors, so that a row with an image, or fed by `inputs_embeds`, is a text like any other."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
import xxhash

UNKNOWN = -1  # in place of a token id. Ids below it stand for vectors that are no token's


class Vectors:
    def __init__(self, model: Any) -> None:
        self.model, self.embed = model, model.hf.get_input_embeddings().forward
        self.others: list[torch.Tensor] = []

    @cached_property
    def ids(self) -> dict[int, int]:
        """By digest."""
        tokens = torch.arange(self.model.vocabulary_size, device=self.model.device)
        digests = (digest for piece in tokens.split(4096) for digest in self._digests(self.embed(piece)))
        return {digest: token for token, digest in enumerate(digests)}

    @torch.no_grad()
    def ids_of(self, vectors: torch.Tensor) -> np.ndarray:
        """[rows, fed, hidden] -> [rows, fed]"""
        flat, ids = vectors.flatten(0, 1), []
        for vector, digest in zip(flat, self._digests(flat), strict=True):
            if digest not in self.ids:
                self.others.append(vector.clone())
                self.ids[digest] = UNKNOWN - len(self.others)
            ids.append(self.ids[digest])
        return np.reshape(ids, vectors.shape[:2])

    def inputs(self, ids: list[int]) -> dict[str, torch.Tensor]:
        """For one row."""
        tokens = torch.tensor([ids], device=self.model.device)
        if min(ids) >= 0:
            return {"input_ids": tokens}
        vectors = self.embed(tokens.clamp(min=0))
        for place, token in enumerate(ids):
            if token < UNKNOWN:
                vectors[0, place] = self.others[UNKNOWN - token - 1]
        return {"inputs_embeds": vectors}

    def _digests(self, vectors: torch.Tensor) -> list[int]:
        return [xxhash.xxh3_64_intdigest(each.data) for each in vectors.float().contiguous().cpu().numpy()]
