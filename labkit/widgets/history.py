"""The playground's runs: what each is called, what it is compared with, and its lines in the two tables."""

from collections.abc import Mapping
from dataclasses import dataclass
from html import escape
from typing import Any

from labkit.data.task import Task
from labkit.foundation.notebook import folded, literal, table
from labkit.foundation.results.run import Run
from labkit.plots.comparison import figures
from labkit.widgets.controls import RED
from labkit.widgets.pickers import Picked
from labkit.widgets.switchboard import in_words

SHORTER = "as far as the shorter one goes"


@dataclass(frozen=True)
class ChartedRun:
    number: int
    name: str
    run: Run
    picked: Picked
    options: dict[str, Any]  # all that `generate` was given, with a draft model by its name
    model: str  # its name or folder
    code: str
    figures: dict[str, Any]
    reference: "ChartedRun | None"

    def record(self, is_reference: bool) -> dict[str, Any]:
        run, found = self.run, self.figures
        comparison = found["agreement"]
        uncompared = "the reference" if is_reference else "not compared"
        agreement = f"{comparison.agreeing} of {len(run.texts)}" if comparison else uncompared
        return {
            "run": self.name,
            "model": found["model"],
            "dtype": found["dtype"],
            "weights": found["quantization"] or "as loaded",
            "data": self.picked.label,
            "as chats": self.picked.as_chats,
            "settings": in_words(self.options),
            "layout": run.layout,
            "seconds": round(run.seconds, 3),
            "first token (s)": round(found["first_token_seconds"] or 0, 3),
            "tokens/s": round(found["tokens_per_second"], 1),
            "cache (MB)": round(found["cache_megabytes"], 1),
            "passes": found["passes"],
            "tokens computed": found["tokens_computed"],
            "accuracy": str(found["accuracy"] or ""),
            "agreement": agreement + (", on their common length" if comparison and comparison.shortened else ""),
            "compared with": self.reference.name if self.reference else "",
            "lossy": "; ".join(run.lossy),
        }

    def _same_tokens(self, row: int) -> bool | str | None:
        if self.reference is None:
            return None
        is_same = self.figures["agreement"].first_difference[row] is None
        return is_same and (self.run.token_ids[row] == self.reference.run.token_ids[row] or SHORTER)

    def replies(self) -> list[dict[str, Any]]:
        task = self.picked.task
        verdicts = _verdicts(task, self.run)
        return [
            {
                "run": self.name,
                "prompt": task.prompts[row],
                "text": text,
                "finish_reason": self.run.finish_reasons[row],
                "expected": task.answers[row] if task.answers else "",
                "verdict": verdicts[row],
                "same tokens": self._same_tokens(row),
            }
            for row, text in enumerate(self.run.texts)
        ]


class History(list[ChartedRun]):
    def records(self) -> list[dict[str, Any]]:
        references = {entry.reference.number for entry in self if entry.reference}
        return [entry.record(entry.number in references) for entry in self]

    def add(self, run: Run, picked: Picked, changed: dict[str, Any], model: str, code: str) -> ChartedRun:
        """It is named after its changed switches, and whatever else sets it apart from the first run."""
        words = []
        if self:
            first = self[0]
            same_name = run.environment["model"] == first.run.environment["model"]
            apart = {
                model if same_name else run.environment["model"]: model != first.model,
                run.environment["dtype"]: run.environment["dtype"] != first.run.environment["dtype"],
                picked.label: picked.task.as_chats().prompts != first.picked.task.as_chats().prompts,
            }
            words = [word for word, differs in apart.items() if differs]
        if rounding := run.environment.get("quantization"):
            words.append(f"weights in {rounding.partition(',')[0]}")
        words += ["as chats"] * picked.as_chats
        number = len(self) + 1
        name = f"{number}. {', '.join([*words, in_words(changed) or 'defaults'])}"
        found = figures(run, picked.task, [entry.run for entry in self])
        reference = next((entry for entry in self if entry.run is found["reference"]), None)
        self.append(ChartedRun(number, name, run, picked, picked.task.options | changed, model, code, found, reference))
        return self[-1]


def _verdicts(task: Task, run: Run) -> list[str]:
    words = {True: "right", False: "wrong", None: ""}
    return [words[mark.correct] for mark in task.marks(run)] if task.answers else [""] * len(run.texts)


VERDICTS = {"right": "✓ right", "wrong": f'<b style="color:{RED}">✗</b> <b>wrong</b>', "": ""}
ENDS = {"eos": "", "stop": "", "length": " <i>(cut off)</i>"}
FIGURES = ("seconds", "first token (s)", "tokens/s", "cache (MB)", "passes", "tokens computed")
TAIL = 50  # characters of a prompt that show before it is unfolded


def runs_table(history: History) -> str:
    """The newest comes first, so that it is in view."""
    header = ("run", *FIGURES, "right answers", "same tokens")
    return scrolling(table(header, map(_run_line, history[::-1], history.records()[::-1])), 150)


def _run_line(entry: ChartedRun, record: dict[str, Any]) -> list[str]:
    accuracy = entry.figures["accuracy"]
    return [
        escape(entry.name) + (f' <b title="{escape(record["lossy"])}">(lossy)</b>' if record["lossy"] else ""),
        *(f"{record[name]:,}" for name in FIGURES),
        f"{accuracy.correct:,} of {accuracy.total:,}" if accuracy else "no answers",
        record["agreement"] + (f" (against run {entry.reference.number})" if entry.reference else ""),
    ]


def replies_table(entry: ChartedRun) -> str:
    header = ["row", "prompt", "reply"]
    header += ["expected", "verdict"] if entry.picked.task.answers else []
    header += [f"against run {entry.reference.number}"] if entry.reference else []
    lines = []
    for row, reply in enumerate(entry.replies()):
        line = [str(row), _prompt(reply["prompt"]), literal(reply["text"]) + ENDS.get(reply["finish_reason"], "")]
        if entry.picked.task.answers:
            line += [literal(reply["expected"]), VERDICTS[reply["verdict"]]]
        if entry.reference:
            theirs = literal(entry.reference.run.texts[row])
            words = {True: "same", False: f"<b>differs:</b> {theirs}", SHORTER: f"same {SHORTER}: {theirs}"}
            line.append(words[reply["same tokens"]])
        lines.append(line)
    return scrolling(table(header, lines), 300)


def _prompt(prompt: Any) -> str:
    """Prompts often begin alike, so a long one is shown by its end."""
    text = prompt if isinstance(prompt, str) else "\n".join(map(_message, prompt))
    if len(text) <= TAIL:
        return literal(text)
    return folded(literal("…" + text[-TAIL:].replace("\n", "↵")), literal(text, 5000))


def _message(message: Any) -> str:
    return f"{message.get('role')}: {message.get('content')}" if isinstance(message, Mapping) else str(message)


def scrolling(content: str, height: int) -> str:
    return f'<div style="max-height:{height}px;overflow:auto" tabindex="0">{content}</div>'
