"""HumanEval: function stubs whose completions differ widely in length. No code is ever run."""

from dataclasses import replace
from os import PathLike

from labkit.data.files import read_prompts
from labkit.data.task import Task

# A line that starts like this at the left margin means that the function's body is over.
STOP = ("\nclass", "\ndef", "\n#", "\nif", "\nprint")


def humaneval(path: str | PathLike[str] | None = None) -> Task:
    """The 164 stubs, from the Hub or from a file. There are no answers: marking code would mean running it."""
    source, split = ("hf:openai/openai_humaneval", "test") if path is None else (path, None)
    stubs = read_prompts(source, prompt_column="prompt", answer_column="", split=split)
    credit = f"Chen et al. 2021, MIT; {stubs.name}"
    return replace(stubs, name="HumanEval", source=credit, max_new_tokens=192, stop=STOP)
