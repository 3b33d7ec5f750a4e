"""ASDiv and SVAMP: arithmetic word problems, as chats that all begin with one system prompt."""

import re
from collections import Counter
from dataclasses import dataclass
from os import PathLike

from labkit.data.sources import read_table
from labkit.data.tables import ReadOptions, Table, as_text
from labkit.data.task import Task
from labkit.errors import LabkitError

# With a chat template around it, this is the shared prefix: about 45 tokens.
SYSTEM_PROMPT = (
    "You solve arithmetic word problems. Read the whole problem with care, and then reply with only the number that "
    "answers it. Do not show your working, and write no words or units."
)
# The reply is begun for the model. Left to itself it starts a sentence, and five tokens end before the number.
REPLY_START = "The answer is: "
ANSWER_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")


@dataclass(frozen=True)
class Collection:
    name: str
    credit: str
    hub_name: str
    split: str
    own_column: str  # a column that the other collection lacks


ASDIV = Collection("ASDiv", "Miao, Liang and Su 2020, CC BY-NC 4.0", "EleutherAI/asdiv", "validation", "formula")
SVAMP = Collection("SVAMP", "Patel, Bhattamishra and Goyal 2021, MIT", "ChilleD/SVAMP", "train+test", "equation")


def asdiv(path: str | PathLike[str] | None = None) -> Task:
    """The 2,089 ASDiv problems whose answer holds one number, from the Hub or from a file."""
    return _task(ASDIV, _read(ASDIV, path))


def svamp(path: str | PathLike[str] | None = None) -> Task:
    """The 1,000 SVAMP problems, from the Hub or from a file."""
    return _task(SVAMP, _read(SVAMP, path))


def word_problems(path: str | PathLike[str]) -> Task:
    """A file of ASDiv or of SVAMP problems, whichever its columns show it to be."""
    table = read_table(path, ReadOptions(prompt_column="question"))
    for collection in (ASDIV, SVAMP):
        if table.has(collection.own_column):
            return _task(collection, table)
    raise LabkitError(
        f"{table.name} is neither ASDiv (which has a 'formula' column) nor SVAMP (an 'Equation' column). "
        "Give one of those, or read your own prompts with read_prompts."
    )


def _read(collection: Collection, path: str | PathLike[str] | None) -> Table:
    if path is None:
        return read_table(f"hf:{collection.hub_name}", ReadOptions(split=collection.split))
    return read_table(path, ReadOptions(prompt_column="question"))


def _task(collection: Collection, table: Table) -> Task:
    # Columns match in any case: ASDiv says "answer" and SVAMP "Answer".
    columns = [table.column(name, f"Give a copy of {collection.name}.") for name in ("body", "question", "answer")]
    prompts, answers, skipped = [], [], Counter(table.skipped)
    for row in table.rows:
        body, question, answer = (as_text(row.cells.get(column)).strip() for column in columns)
        numbers = ANSWER_NUMBER.findall(answer)  # ASDiv adds units: "9 (apples)"
        if not question:
            skipped["no question"] += 1
        elif len(numbers) != 1:
            skipped["several numbers in the answer" if numbers else "no number in the answer"] += 1
        else:
            turns = {"system": SYSTEM_PROMPT, "user": f"{body} {question}".strip(), "assistant": REPLY_START}
            prompts.append([{"role": role, "content": content} for role, content in turns.items()])
            answers.append(numbers[0].removesuffix(".0"))
    if not prompts:
        raise LabkitError(
            f"{table.name} has no problem with one number as its answer. Give a copy of {collection.name}."
        )
    return Task(collection.name, prompts, answers, f"{collection.credit}; {table.name}", dict(skipped))
