"""Mark a reply, and say how far an accuracy can be trusted."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from statistics import median

Z_95 = 1.959964  # 95% of a normal distribution lies within this many standard deviations

NUMBER = re.compile(
    r"""
    (?P<minus> (?<!\w) - [$€£]? )?                          # the hyphen in "B-52" is no sign
    (?P<digits>
        (?: \d{1,3} (?:,\d{3})+ (?!\d) | \d+ ) (?:\.\d+)?   # 1,234 or 1234, with decimals or without
        | (?<![\w.]) \.\d+                                  # .5, but not the end of "is...5"
    )
    (?P<exponent> [eE] [-+]? \d{1,3} (?!\d) )?
    (?: / (?P<denominator> \d+ ) )?
    """,
    re.VERBOSE,
)
WORKED = re.compile(r"#### *(\S[^\n]*?)\s*\Z")  # GSM8K's answers show their working, and end "#### 7"
CONCLUSION = re.compile(
    r"(?:####(?= *\S+ *$)|\\boxed\{|answer is|answer:)[\s:*$]*(?=-?\$?\d)", re.IGNORECASE | re.MULTILINE
)
UNIT = re.compile(r" \([^\d()]+\)\s*\Z")  # ASDiv's answers are like "9 (apples)"
SENTENCE_END = re.compile(r"[.!?]\s|[。！？\n]")
WRAPPING = " .,;:!?。！？\"'“”‘’«»`*"
STATEMENT_END = re.compile(r"(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b(?:Mt|St|Dr|Mr)\.)\s|\n")  # but not after an initial
POINT = re.compile(r"\bis (\S*\d)[.!]?$")  # "The sum of 2 and 3 is 5."
HEDGE = re.compile(r"\b(not|cannot|never|neither|or)\b|n['’]t\b")
YES_OR_NO = ("yes", "no", "true", "false")
RULE = (
    'A number is compared with the reply\'s first number, or with the one after "=" or a closing "is". Any other '
    'answer must be the whole reply, or be stated in its first sentence, with no "not" or "or".'
)
PROSE_WORDS = 12  # nobody matches an answer longer than this word for word


def read_number(text: str) -> Fraction | None:
    """The number that a reply gives, exactly; None if it gives none.

    Only the first line with a digit is read. Its first number counts, or the first after its last "=".
    So "50%" is 50, ".5" is 1/2, "-$5" and "−5" are -5, "1,234" is 1234, "3/4" is 3/4 and "3 + 4 = 7" is 7.
    """
    match = _number_in(text, worked=False)
    return _value(match) if match else None


def _value(match: re.Match[str]) -> Fraction | None:
    try:
        size = Fraction(match["digits"].replace(",", "") + (match["exponent"] or "")) / int(match["denominator"] or 1)
    except (ZeroDivisionError, ValueError):  # "3/0", or more digits than Python will convert
        return None
    return -size if match["minus"] else size


def is_worked(answer: str) -> bool:
    return _result(answer) != answer


def _result(answer: str) -> str:
    """Without its working, if it shows any."""
    worked = WORKED.search(answer, max(answer.rfind("####"), 0))
    return worked[1] if worked and _whole_number(worked[1]) is not None else answer


def _whole_number(answer: str) -> Fraction | None:
    match = NUMBER.fullmatch(answer.replace("−", "-").strip().strip("+$€£% \xa0"))
    return _value(match) if match else None


def _number_in(reply: str, worked: bool) -> re.Match[str] | None:
    reply = reply.replace("−", "-")
    if not worked:
        line = next((line for line in reply.splitlines() if re.search(r"\d", line)), "")
        return NUMBER.search(line.rpartition("=")[2])
    if conclusion := CONCLUSION.search(reply):
        return NUMBER.search(reply, conclusion.end())
    return next(reversed(list(NUMBER.finditer(reply))), None)


def _bare(text: str) -> str:
    """Without case, and without the spaces, quotes and full stop around it, unless those are all that it has."""
    text = " ".join(text.split()).casefold()
    return text.strip(WRAPPING) or text


@dataclass(frozen=True)
class Mark:
    """One row's verdict, with the two things that were compared."""

    expected: str
    got: str
    correct: bool | None  # None where there is no answer


def mark(reply: str, answer: str) -> Mark:
    """By `RULE`."""
    expected, sentence = _result(answer), STATEMENT_END.split(reply.strip(), maxsplit=1)[0]
    if (number := _whole_number(UNIT.sub("", expected))) is not None:
        point = not is_worked(answer) and POINT.search(sentence)
        found = _number_in(point[1] if point else reply, is_worked(answer))
        return Mark(expected, found[0] if found else "", found is not None and _value(found) == number)
    if not answer:
        return Mark("", reply.strip(), None)
    first = SENTENCE_END.split(reply.strip(), maxsplit=1)[0]
    if _bare(first) == _bare(answer):
        return Mark(answer, first, True)
    if _states(sentence, answer):
        return Mark(answer, sentence, True)
    return Mark(answer, reply.strip(), _bare(reply) == _bare(answer))


def _states(sentence: str, answer: str) -> bool:
    """A letter, or a word such as "no", would be found in any sentence, so it must open it or be its point."""
    words, answer = _bare(sentence), _bare(answer)
    if answer in YES_OR_NO and re.match(rf"{answer}(,| (it|there|they)\b)", words):
        return True
    pattern = rf"(?<![\w-]){re.escape(answer)}(?![\w-]|[.,:/]\d)"
    if len(answer) == 1 or answer in YES_OR_NO:
        pattern = rf"\bis[ :\"*]+{re.escape(answer)}$"
    return (
        bool(re.search(pattern, words)) and not sentence.endswith("?") and not HEDGE.search(words.replace(answer, ""))
    )


def why_low(marks: Sequence[Mark], cut_off: int) -> str:
    """What an accuracy needs said beside it: a bare 0% would blame the model for the file or the token limit."""
    if marks and median(len(row.expected.split()) for row in marks) > PROSE_WORDS:
        return "The answers are free text, which a reply cannot be expected to match word for word"
    if not marks or any(row.correct for row in marks):
        return ""
    too_short = (len(row.got) < (len(row.expected) if _whole_number(row.expected) is None else 1) for row in marks)
    if cut_off == len(marks) and all(too_short):
        return "No reply could match: each was cut off before it could give its answer. Raise max_new_tokens"
    if not any(row.got for row in marks):
        return "No reply could match: each was empty, or had no number where one was expected"
    return f"No reply matched: the first expected {marks[0].expected[:40]!r} and got {marks[0].got[:40]!r}"


@dataclass(frozen=True)
class Accuracy:
    """How many replies were right. Equal accuracies do not make two runs equal: compare their tokens for that."""

    correct: int
    total: int
    cut_off: int = 0  # replies that did not end by themselves; they are marked on what they had said
    remark: str = field(default="", compare=False)  # why no reply matched, or why none can

    @property
    def rate(self) -> float:
        return self.correct / self.total if self.total else 0.0

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval, which unlike rate ± 2 standard errors stays honest near 0% and 100%."""
        if not self.total:
            return 0.0, 1.0
        n, p, z2 = self.total, self.rate, Z_95**2
        centre = (p + z2 / (2 * n)) / (1 + z2 / n)
        radius = Z_95 * math.sqrt(p * (1 - p) / n + z2 / (4 * n * n)) / (1 + z2 / n)
        # Rounding must not push an end past the rate, or an error bar gets a negative length.
        return min(p, max(0.0, centre - radius)), max(p, min(1.0, centre + radius))

    def __str__(self) -> str:
        low, high = self.interval
        cut_off = f"; {self.cut_off:,} cut off" if self.cut_off else ""
        counts = f"{self.correct:,} of {self.total:,}{cut_off}"
        remark = f". {self.remark}." if self.remark else ""
        return f"{self.rate:.0%} (95% interval {100 * low:.0f} to {high:.0%}; {counts}){remark}"
