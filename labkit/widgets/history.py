"""The playground's runs: what each is called, what it is compared with, and its lines in the tables."""

from dataclasses import dataclass
from typing import Any

from labkit.data.task import Task
from labkit.foundation.results.run import Run
from labkit.plots.comparison import figures
from labkit.widgets.prompt_picker import Picked
from labkit.widgets.switchboard import in_words


@dataclass(frozen=True)
class Entry:
    number: int
    name: str
    run: Run
    picked: Picked
    options: dict[str, Any]  # all that `generate` was given, with a draft model by its name
    model: str  # its name or folder
    code: str
    figures: dict[str, Any]
    reference: "Entry | None"

    def record(self, is_reference: bool) -> dict[str, Any]:
        run, found = self.run, self.figures
        comparison = found["agreement"]
        uncompared = "the reference" if is_reference else "not compared"
        agreement = f"{comparison.agreeing} of {len(run.texts)}" if comparison else uncompared
        return {
            "run": self.name,
            "model": run.environment["model"],
            "dtype": run.environment["dtype"],
            "data": self.picked.label,
            "settings": in_words(self.options),
            "layout": run.layout,
            "seconds": round(run.seconds, 3),
            "first token (s)": round(found["first_token"], 3),
            "tokens/s": round(found["throughput"], 1),
            "cache (MB)": round(found["memory"], 1),
            "accuracy": str(found["accuracy"] or ""),
            "agreement": agreement + (", on their common length" if comparison and comparison.shortened else ""),
            "compared with": self.reference.name if self.reference else "",
            "lossy": "; ".join(run.lossy),
        }

    def replies(self) -> list[dict[str, Any]]:
        task, comparison = self.picked.task, self.figures["agreement"]
        verdicts = _verdicts(task, self.run)
        return [
            {
                "run": self.name,
                "prompt": task.prompts[row],
                "text": text,
                "finish_reason": self.run.finish_reasons[row],
                "expected": task.answers[row] if task.answers else "",
                "verdict": verdicts[row],
                "same tokens": comparison.first_difference[row] is None if comparison else None,
            }
            for row, text in enumerate(self.run.texts)
        ]


class History(list[Entry]):
    def records(self) -> list[dict[str, Any]]:
        references = {entry.reference.number for entry in self if entry.reference}
        return [entry.record(entry.number in references) for entry in self]

    def add(self, run: Run, picked: Picked, changed: dict[str, Any], model: str, code: str) -> Entry:
        """It is named after its changed switches, and whatever else sets it apart from the first run."""
        words = []
        if self:
            first = self[0]
            same_name = run.environment["model"] == first.run.environment["model"]
            apart = {
                model if same_name else run.environment["model"]: model != first.model,
                run.environment["dtype"]: run.environment["dtype"] != first.run.environment["dtype"],
                picked.label: picked.task.prompts != first.picked.task.prompts,
            }
            words = [word for word, differs in apart.items() if differs]
        number = len(self) + 1
        name = f"{number}. {', '.join([*words, in_words(changed) or 'defaults'])}"
        found = figures(run, picked.task, [entry.run for entry in self])
        reference = next((entry for entry in self if entry.run is found["reference"]), None)
        self.append(Entry(number, name, run, picked, picked.task.options | changed, model, code, found, reference))
        return self[-1]


def _verdicts(task: Task, run: Run) -> list[str]:
    words = {True: "right", False: "wrong", None: ""}
    return [words[mark.correct] for mark in task.marks(run)] if task.answers else [""] * len(run.texts)
