"""Reading numbers, accuracy, tasks and CSV export."""

import csv
import io
from fractions import Fraction
from types import SimpleNamespace

import pytest

from labkit.data.export import write_csv
from labkit.data.scoring import Accuracy, mark, read_number
from labkit.data.task import Task
from labkit.errors import LabkitError

READINGS = {
    "50%": 50,
    ".5": Fraction(1, 2),
    "-$5": -5,
    "$-5": -5,
    "−5": -5,
    "1,234": 1234,
    "1,234.50": Fraction(2469, 2),
    "1,2345": 1,
    "3/4": Fraction(3, 4),
    "3 + 4 = 7": 7,
    "3 + 4 =": None,
    "": None,
    "seven": None,
    "3/0": None,
    "It is 12.": 12,
    "It is...5": 5,
    "B-52": 52,
    "1.5e3": 1500,
    "１２": 12,
    "Sure:\n9 of 12\nx = 4": 9,
}


@pytest.mark.parametrize(("reply", "number"), READINGS.items())
def test_each_reply_has_one_reading(reply, number):
    assert read_number(reply) == number


def test_an_endless_number_is_no_number():
    assert read_number("9" * 5000) is None


@pytest.mark.parametrize(
    ("reply", "answer", "right"),
    [
        ("51 dollars", "51.0", True),
        ("3/4", "0.75", True),
        ("-3", "−3", True),
        ("5", "$5", True),
        ("5", "-5", False),
        (" STRASSE\n", "Straße", True),
        ("2", "Vendor 2", False),
        ("3", "3:30", False),
        ("9.", "9 (apples)", True),
        (" Tokyo.", "Tokyo", True),
        ("The capital of France is Paris.", "Paris", True),
        ("Paris is the capital. Rome is not.", "Paris", True),
        ("Rome. Paris is larger.", "Paris", False),
        ("It is Rome, not Paris.", "Paris", False),
        ("It isn't Paris.", "Paris", False),
        ("Paris or Rome.", "Paris", False),
        ("Is it Paris? No.", "Paris", False),
        ("A Parisian street.", "Paris", False),
        ("It is a cat.", "A", False),
        ("The answer is B.", "B", True),
        ("The answer is yes.", "yes", True),
        ('The statement "true" is false.', "true", False),
        ("It cannot be Paris.", "Paris", False),
        ("It was written by J. K. Rowling.", "Rowling", True),
        ("The sum of 2 and 3 is 5.", "5", True),
        ("The sum of 2 and 3 is 5.", "2", False),
        ("No, it is not.", "no", True),
        ("Yes, there is no doubt.", "no", False),
        ('"**Tokyo**"!', "tokyo.", True),
        (" Tokyo. It is large.", "Tokyo", True),
        ("Tokyo\n\nQ: And Peru?", "Tokyo", True),
        ("St.  Louis.", "St. Louis", True),
        ("Tokyo or Kyoto", "Tokyo", False),
        ("Not Tokyo.", "Tokyo", False),
        ("C", "C++", False),
        ("", "?", False),
        ("!", "?", False),
        ("7", "3 + 4 = 7\n#### 7", True),
        ("#### 1. Add\nShe has 3, then 7.", "#### 7", True),
        ("3 and 4.\n#### 7\nQ: 9 more?", "#### 7", True),
        ("The answer is **7**, not 8.", "#### 7", True),
        (r"$\boxed{7}$ in 2 steps", "#### 7", True),
        ("7 + 1 = 8", "#### 7", False),
    ],
)
def test_numbers_compare_by_value_and_the_rest_as_text(reply, answer, right):
    assert mark(reply, answer).correct is right


@pytest.mark.parametrize(
    ("reply", "reason", "answer", "remark"),
    [
        ("Sure", "eos", "a long answer " * 5, "free text"),
        ("To solve this", "length", "7", "No reply could match: each was cut off"),
        ("New", "length", "New York", "No reply could match: each was cut off"),
        ("seven", "eos", "7", "No reply could match: each was empty, or had no number"),
        ("8 figs and", "length", "70", "the first expected '70' and got '8'"),
    ],
)
def test_no_accuracy_is_a_bare_zero(reply, reason, answer, remark):
    assert remark in str(Task("t", ["a"], [answer]).score(SimpleNamespace(texts=[reply], finish_reasons=[reason])))


def test_accuracy_shows_its_interval():
    assert str(Accuracy(40, 96, 3)) == "42% (95% interval 32 to 52%; 40 of 96; 3 cut off)"
    assert Accuracy(0, 0).interval == (0, 1)


@pytest.mark.parametrize(("correct", "total"), [(0, 7), (40, 96), (13, 13)])
def test_the_interval_is_wilsons(correct, total):
    expected = pytest.importorskip("scipy.stats").binomtest(correct, total).proportion_ci(method="wilson")
    accuracy = Accuracy(correct, total)
    assert accuracy.interval == pytest.approx(tuple(expected), abs=1e-6)
    assert accuracy.interval[0] <= accuracy.rate <= accuracy.interval[1]


def test_unfinished_replies_are_counted_as_cut_off():
    run = SimpleNamespace(texts=["1", "2", "123", ""], finish_reasons=["eos", "stop", "length", "interrupted"])
    assert Task("t", list("abcd"), ["1", "3", "123456", "4"]).score(run) == Accuracy(1, 4, 2)


def test_samples_keep_prompts_beside_their_answers():
    task = Task("t", list("abcdefghij"), list("0123456789"))
    assert (task.take(2).prompts, task.take(2).answers) == (["a", "b"], ["0", "1"])
    assert (task.spread(4).prompts, task.spread(4).answers) == (list("acfh"), list("0257"))
    assert task.take(99) == task.spread(99) == task


def test_a_join_keeps_every_row():
    both = Task("a", ["x"], ["1"], "A", {"odd": 1}) + Task("b", ["y"], None, "B", {"odd": 2}, 9, ("\n",))
    assert (both.prompts, both.max_new_tokens, both.stop) == (["x", "y"], 9, ("\n",))
    assert both.describe() == "a + b: 2 rows (A + B); skipped 3 (odd); 1 without an answer, not scored"
    assert both.score(SimpleNamespace(texts=["1", ""], finish_reasons=["eos", "length"])) == Accuracy(1, 1, 0)


def test_mistakes_with_a_task_are_refused():
    run = SimpleNamespace(texts=["1"], finish_reasons=["eos"])
    with pytest.raises(LabkitError, match="no answers"):
        Task("t", ["a"]).score(run)
    with pytest.raises(LabkitError, match="1 replies but t has 2 rows"):
        Task("t", ["a", "b"], ["1", "2"]).score(run)
    with pytest.raises(LabkitError, match="1 or more"):
        Task("t", ["a"]).take(0)


def test_exported_formulas_stay_text_and_numbers_stay_numbers():
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\tx"]
    plain = ["-5", "007", "<script>", "$x^$", "你好 🙂", 'two\n"lines"']
    text = write_csv([{"=h": cell, "n": -1.5} for cell in formulas + plain])
    header, *rows = csv.reader(io.StringIO(text), quoting=csv.QUOTE_NONNUMERIC)
    assert header == ["'=h", "n"]
    assert rows == [["'" + cell, -1.5] for cell in formulas] + [[cell, -1.5] for cell in plain]


def test_export_takes_uneven_rows_and_lists():
    assert write_csv([{"a": [1, 2]}, {"b": 3}]) == '"a","b"\n"[1, 2]",""\n"",3\n'
    assert write_csv([]) == ""
