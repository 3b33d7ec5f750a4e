"""Files as people really save them give the same prompts as clean ones, or a message that says what to do."""

import gzip
import io
import json

import openpyxl
import pytest

from labkit.data import tables
from labkit.data.files import read_prompts
from labkit.errors import LabkitError
from tests.support.data_files import parquet, read

PROMPTS = ["007", "NA", "null", "Café, “x”; y", "two\nlines", "=1+1"]
ANSWERS = ["7", "2.5", "-3", "1234.5", "yes", "2"]
CSV = 'prompt,answer\n007,7\nNA,2.5\nnull,-3\n"Café, “x”; y",1234.5\n"two\nlines",yes\n=1+1,2\n'
GERMAN = 'prompt;answer\n007;7\nNA;2,5\nnull;-3\n"Café, “x”; y";1.234,5\n"two\nlines";yes\n=1+1;2\n'
TSV = GERMAN.replace(";", "\t").replace("”\t", "”;")
RECORDS = [{"prompt": prompt, "answer": answer} for prompt, answer in zip(PROMPTS, ANSWERS, strict=True)]
JSONL = "\n".join(map(json.dumps, RECORDS))
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "<script>你好 🙂"}]


def xlsx(**sheets):
    book, file = openpyxl.Workbook(write_only=True), io.BytesIO()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


SHEET = [["Prompts"], [], [None, " Prompt", "ANSWER"]]
SHEET += [[None, *cells] for cells in zip(PROMPTS, [7.0, 2.5, -3, 1234.5, "yes", 2], strict=True)]
SAME = {
    "clean.csv": CSV,
    "bom.CSV": CSV.encode("utf-8-sig"),
    "utf16.csv": CSV.encode("utf-16"),
    "utf16-no-bom.csv": CSV.encode("utf-16-be"),
    "windows.csv": CSV.replace("\n", "\r\n").encode("cp1252"),
    "german.csv": GERMAN,
    "declared.csv": "sep=;\n" + GERMAN,
    "header.csv": CSV.replace("prompt,answer", " Prompt , ANSWER "),
    "empty-rows.csv": "\n" + CSV.replace("NA", ",\n\nNA") + " ,\n",
    "title.csv": "Prompts\nWeek 1, group B\n\n" + CSV,
    "joined.csv": CSV.replace("NA", "\ufeffprompt,answer\nNA"),
    "fenced.csv": f"```csv\n{CSV}```\n",
    "fenced.jsonl": f"```\n{JSONL}\n```",
    "tabs.tsv": TSV,
    "excel-unicode.txt": TSV.encode("utf-16"),
    "list.json": json.dumps(RECORDS),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "columns.json": json.dumps({"prompts": PROMPTS, "answers": ANSWERS}),
    "pandas.json": json.dumps({"prompt": dict(enumerate(PROMPTS)), "answer": dict(enumerate(ANSWERS))}),
    "lines.json": JSONL.replace("prompt", "Prompt", 1),
    "lines.jsonl.gz": gzip.compress(JSONL.encode()),
    "table.parquet": parquet(RECORDS),
    "book.xlsx": xlsx(Notes=[["Read me"]], Data=SHEET),
}


@pytest.mark.parametrize("name", SAME)
def test_every_way_of_saving_gives_the_same_task(name):
    task = read(name, SAME[name])
    assert (task.prompts, task.answers) == (PROMPTS, ANSWERS)


PROMPT_CASES = [
    ("a.txt", 'prompt\r\n\r\n  "a", b \r\nc\u2028d', {}, ["prompt", '  "a", b', "c\u2028d"]),
    ("a.csv", "prompt\nOne, two\nThree", {}, ["One, two", "Three"]),
    ("a.csv", "Questions\n\nprompt\ntext", {}, ["text"]),
    ("a.csv", "Week 1\nprompt\nx", {}, ["x"]),
    ("a.csv", 'id, prompt\n1, "a, b"\n2, c', {}, ["a, b", "c"]),
    ("a.csv", "id,prompt\n1,  return x", {}, ["  return x"]),
    ("a.csv", "prompt\n" + "x" * 200_000, {}, ["x" * 200_000]),
    ("a.csv", "a;1\nb;2", {"header_row": 0, "prompt_column": "1"}, ["a", "b"]),
    ("a.csv", "id,My Text\n1,a", {"prompt_column": "my_text"}, ["a"]),
    ("a.csv", "id,prompt\n1,\n2,b", {"skip_empty": True}, ["b"]),
    ("a.tsv", 'prompt\tid\n"Hi" she said\t1', {}, ['"Hi" she said']),
    ("a.dat", "Привет".encode("cp1251"), {"format": "txt", "encoding": "cp1251"}, ["Привет"]),
    ("a.json", '["a", 1.50, "你好"]', {}, ["a", "1.50", "你好"]),
    ("a.json", json.dumps([CHAT, "b"]), {}, [CHAT, "b"]),
    ("a.json", json.dumps(CHAT), {}, [CHAT]),
    ("a.jsonl", json.dumps({"messages": CHAT}), {}, [CHAT]),
    ("a.parquet", parquet([{"messages": CHAT}]), {}, [CHAT]),
    ("a.xlsx", xlsx(A=[["prompt"], ["a"]], B=[["prompt"], [12]]), {"sheet": "b"}, ["12"]),
]


@pytest.mark.parametrize(("name", "content", "options", "prompts"), PROMPT_CASES, ids=range(len(PROMPT_CASES)))
def test_prompts(name, content, options, prompts):
    assert read(name, content, **options).prompts == prompts


@pytest.mark.parametrize(
    ("rows", "options", "answers"),
    [
        ("a;1,234", {"decimal": ","}, ["1.234"]),
        ("a;1,234", {"decimal": "."}, ["1234"]),
        ("a;1,234\nb;0.5", {}, ["1234", "0.5"]),
        ("a;1 234,5 €\nb;1.000", {}, ["1234.5€", "1000"]),
        ("a;24.12.2014\nb;\nc;3/4", {}, ["24.12.2014", "", "3/4"]),
        ("a;1", {"answer_column": ""}, None),
    ],
)
def test_answers(rows, options, answers):
    assert read("a.csv", "prompt;answer\n" + rows, **options).answers == answers


REFUSALS = [
    ("a.csv", "", {}, "no prompts"),
    ("a.json", "[]", {}, "no prompts"),
    ("a.csv", "id,kind,body\n1,question,x", {}, "'id', 'kind', 'body'.*--prompt-column"),
    ("a.csv", "text,question\na,b", {}, "several columns.*--prompt-column"),
    ("a.csv", "prompt,prompt\na,b", {}, "2 columns called"),
    ("a.csv", CSV, {"answer_column": "gold"}, "no column 'gold'.*--answer-column"),
    ("a.csv", "prompt,answer\na,1\n,2", {}, "line 3.*--skip-empty"),
    ("a.csv", "prompt,answer\na, b,1", {}, "line 2.*more cells"),
    ("a.csv", 'prompt,answer\n"a,1\nb,2', {}, "line 2.*quote"),
    ("a.csv", "prompt;answer\na;1.234", {}, "line 2: '1.234'.*--decimal"),
    ("a.csv", "prompt;answer\na;1.5\nb;2,5", {}, "both decimal marks"),
    ("a.csv", CSV, {"promt_column": "x"}, "Did you mean 'prompt_column'"),
    ("a.csv", CSV, {"delimiter": ";;"}, "--delimiter"),
    ("a.csv", CSV, {"encoding": "utf-9"}, "--encoding"),
    ("a.csv", CSV, {"header_row": 99}, "--header-row"),
    ("a.txt", b"\xff\x81\x00", {}, "not plain text.*--encoding"),
    ("a.txt", "Café".encode("cp1252"), {"encoding": "utf-8"}, "not utf-8 text"),
    ("a.txt", "Café prices\0\nWhat is two plus five, José?\n", {}, "not plain text"),
    ("a.txt", "x", {"max_megabytes": 0}, "--max-megabytes"),
    ("a.json", '[["a", "b"]]', {}, "neither text nor a chat"),
    ("a.pdf", "x", {}, "--format"),
    ("a.jsonl", '"a"\n{"prompt": }', {}, "line 2, column 12"),
    ("a.json", "[" * 100_000, {}, "too deeply"),
    ("a.json", '{"prompt": "a", "prompt": "b"}', {}, "repeats a key"),
    ("a.json", '["\\ud83d"]', {}, "record 1.*half"),
    ("a.json", '[[{"role": "user"}]]', {}, "neither text nor a chat"),
    ("a.jsonl.gz", SAME["lines.jsonl.gz"][:-9], {}, "gzip"),
    ("a.parquet", SAME["table.parquet"][:-9], {}, "damaged"),
    ("a.xlsx", SAME["book.xlsx"][:-99], {}, "damaged"),
    ("a.xlsx", xlsx(A=SHEET, B=SHEET), {}, "'A', 'B'.*--sheet"),
]


@pytest.mark.parametrize(("name", "content", "options", "message"), REFUSALS, ids=[case[3] for case in REFUSALS])
def test_a_refusal_is_one_line_with_the_way_out(name, content, options, message):
    with pytest.raises(LabkitError, match=message) as refusal:
        read(name, content, **options)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("name", ["clean.csv", "list.json", "lines.jsonl.gz", "table.parquet", "book.xlsx"])
def test_too_many_rows_are_refused(name, monkeypatch):
    monkeypatch.setattr(tables, "MAX_ROWS", 5)
    with pytest.raises(LabkitError, match="limit of 5 rows"):
        read(name, SAME[name])


@pytest.mark.parametrize("name", ["a.txt.gz", "a.parquet", "a.xlsx"])
def test_the_size_limit_holds_after_decompression(name, monkeypatch):
    monkeypatch.setattr(tables, "MAX_BYTES", 20_000)
    content = {
        "a.txt.gz": gzip.compress(b"x" * 30_000),
        "a.parquet": parquet([{"prompt": "x" * 1000}] * 30),
        "a.xlsx": xlsx(A=[["prompt"], ["x" * 30_000]]),
    }[name]
    assert len(content) < 20_000
    with pytest.raises(LabkitError, match="limit of 0.02 MB"):
        read(name, content)
    assert read(name, content, max_megabytes=1).prompts[0].startswith("x" * 1000)


@pytest.mark.parametrize("text", ["£5?", "what?!?!?!", "x → y", "his £1.2", " −6RT. S", "∑∫√∞", "🙂", "你好", "Â£"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_short_unicode_is_never_taken_for_another_encoding(text, encoding):
    task = read("a.txt", text.encode(encoding))
    assert task.prompts == [text] and task.source[:14] == ("" if "8" in encoding else f"read as {encoding}")


def test_a_file_is_described_by_its_name_and_its_guesses(tmp_path):
    path = tmp_path / "my prompts.csv"
    with pytest.raises(LabkitError, match="No such file"):
        read_prompts(path)
    path.write_bytes(("Week 1\n" + CSV).encode("cp1252"))
    assert read_prompts(path).describe() == (
        "my prompts.csv: 6 rows (prompts from 'prompt', answers from 'answer', read as windows-1252); "
        "skipped 1 (above the header)"
    )
