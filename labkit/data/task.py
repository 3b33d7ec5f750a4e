"""A task: prompts, their answers if any, and where they came from."""

from collections import Counter
from collections.abc import Sequence, Sized
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

from labkit.data.scoring import Accuracy, Mark, mark, why_low
from labkit.errors import LabkitError


@dataclass(frozen=True)
class Task:
    name: str
    prompts: list[Any] = field(repr=False)  # strings, or chats: lists of {"role": ..., "content": ...}
    answers: list[str] | None = field(default=None, repr=False)  # a row whose answer is "" is not scored
    source: str = ""  # the credit and the file's name; never a path, because notebooks get shared
    skipped: dict[str, int] = field(default_factory=dict)  # rows of the source that were left out, by reason
    max_new_tokens: int = 5
    stop: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.prompts, Sized) or not isinstance(self.answers, Sized | None):
            raise LabkitError("A Task takes a list of prompts, and a list of answers or None.")
        if self.answers is not None and len(self.answers) != len(self):
            raise LabkitError(f"{self.name} has {len(self)} prompts but {len(self.answers)} answers. Give one each.")

    def __len__(self) -> int:
        return len(self.prompts)

    def take(self, n: int) -> "Task":
        """The first n rows, or all of them if there are fewer."""
        return self._select(range(self._at_most(n)))

    def spread(self, n: int) -> "Task":
        """n evenly spaced rows: a fairer sample than the first n, because data sets often run from easy to hard."""
        n = self._at_most(n)
        return self._select([i * len(self) // n for i in range(n)])

    def as_chats(self) -> "Task":
        """Each text prompt as a user's message, which is what an instruction-tuned model expects."""
        chats = [[{"role": "user", "content": p}] if isinstance(p, str) else p for p in self.prompts]
        return replace(self, prompts=chats)

    @property
    def options(self) -> dict[str, Any]:
        """The options of `generate` that suit these prompts."""
        return {"max_new_tokens": self.max_new_tokens, "stop": list(self.stop)}

    def __add__(self, other: "Task") -> "Task":
        """Every row of both tasks, with the larger token limit and the stop strings of both."""
        if not isinstance(other, Task):
            return NotImplemented
        answers = [answer for task in (self, other) for answer in task.answers or [""] * len(task)]
        return Task(
            name=f"{self.name} + {other.name}",
            prompts=self.prompts + other.prompts,
            answers=answers if any(answers) else None,
            source=" + ".join(dict.fromkeys(filter(None, (self.source, other.source)))),
            skipped=dict(Counter(self.skipped) + Counter(other.skipped)),
            max_new_tokens=max(self.max_new_tokens, other.max_new_tokens),
            stop=tuple(dict.fromkeys(self.stop + other.stop)),
        )

    def describe(self) -> str:
        """One line that says which data this is, and what was left out."""
        line = f"{self.name}: {len(self):,} {'row' if len(self) == 1 else 'rows'}"
        if self.source:
            line += f" ({self.source})"
        if self.skipped:
            line += "; skipped " + ", ".join(f"{count:,} ({reason})" for reason, count in self.skipped.items())
        if self.answers and "" in self.answers:
            line += f"; {self.answers.count(''):,} without an answer, not scored"
        return line

    def marks(self, run: Any) -> list[Mark]:
        """For each row of a run of this task's prompts: what was expected, what the reply gave, and the verdict."""
        if self.answers is None:
            raise LabkitError(f"{self.name} has no answers to score. Read a file with an answer column.")
        if not hasattr(run, "texts"):
            raise LabkitError(f"Scoring takes the Run that generate returns, not a {type(run).__name__}.")
        if len(run.texts) != len(self):
            raise LabkitError(
                f"The run has {len(run.texts)} replies but {self.name} has {len(self)} rows. "
                "Score it with the task whose prompts it ran."
            )
        return list(map(mark, run.texts, self.answers))

    def score(self, run: Any) -> Accuracy:
        scored = {i: row for i, row in enumerate(self.marks(run)) if row.correct is not None}
        marks = list(scored.values())
        cut_off = sum(run.finish_reasons[i] in ("length", "interrupted") for i in scored)
        return Accuracy(sum(bool(row.correct) for row in marks), len(marks), cut_off, why_low(marks, cut_off))

    def _at_most(self, n: int) -> int:
        if not isinstance(n, Integral) or n < 1:
            raise LabkitError(f"Cannot pick {n!r} rows of {self.name}. Ask for a whole number, 1 or more.")
        return min(n, len(self))

    def _select(self, rows: Sequence[int]) -> "Task":
        answers = None if self.answers is None else [self.answers[i] for i in rows]
        return replace(self, prompts=[self.prompts[i] for i in rows], answers=answers)
