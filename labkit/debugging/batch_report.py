"""What `labkit.check_batch` found."""

from dataclasses import dataclass, field

import torch

from labkit.textbook.passes import may_see


@dataclass(repr=False)
class Report:
    """Shows itself as text and a picture. Every tensor is [rows, cached + fed columns]."""

    ids: torch.Tensor  # -1 where a cached token is unknown
    mask: torch.Tensor
    own: torch.Tensor  # the columns that hold the row's own tokens
    positions: torch.Tensor
    cached: int
    window: int | None = None
    labels: dict[int, str] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)  # a short name -> what is wrong, and the fix
    alone: list[str] = field(default_factory=list)  # each row against the row alone
    agrees: list[bool] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.problems and all(self.agrees)

    @property
    def ranks(self) -> torch.Tensor:
        """The right position of each of a row's own tokens."""
        return (self.own.cumsum(-1) - 1).clamp(min=0)

    def full_mask(self, row: int, as_it_should_be: bool = False, queries: slice | None = None) -> torch.Tensor:
        """[fed columns, or those in `queries`; all columns]"""
        places = self.ranks[row] if as_it_should_be else torch.arange(self.ids.shape[1])
        asking = places[queries or slice(self.cached, None)]
        return may_see(asking, places, self.window) & (self.own if as_it_should_be else self.mask)[row]

    def __repr__(self) -> str:
        found = [f"- {problem}" for problem in self.problems.values()] or [
            "Found nothing wrong with the mask or positions."
        ]
        return "\n".join(found + self.alone)

    def _ipython_display_(self) -> None:
        from IPython.display import display

        from labkit.plots.batch import draw_batch

        print(self)
        display(draw_batch(self))
