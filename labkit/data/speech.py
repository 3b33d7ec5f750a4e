"""A few seconds of synthetic speech, and the word error rate of a transcript."""

import json
from pathlib import Path

import jiwer

from labkit.data.task import Task

CLIPS = Path(__file__).parent / "clips"


def synthetic_clips() -> Task:
    """Our own sentences, spoken by a speech synthesiser. No person was recorded."""
    sentences = json.loads((CLIPS / "sentences.json").read_text(encoding="utf-8"))
    paths = [CLIPS / name for name in sentences]
    source = "built into labkit; synthetic, spoken by eSpeak NG"
    return Task("Speech clips", paths, list(sentences.values()), source, max_new_tokens=128)


def word_error_rate(references: list[str], transcripts: list[str]) -> float:
    """Words substituted, dropped and added, per word of the references. Case and punctuation do not count."""
    tidy = jiwer.Compose(
        [
            jiwer.ToLowerCase(),
            jiwer.SubstituteRegexes({"-": " "}),
            jiwer.RemovePunctuation(),
            jiwer.RemoveMultipleSpaces(),
            jiwer.Strip(),
            jiwer.ReduceToListOfListOfWords(),
        ]
    )
    return jiwer.wer(references, transcripts, tidy, tidy)
