import csv
import io
import json

import pyarrow
import pytest
from pyarrow import parquet

from shoal.configs.errors import StartupError
from shoal.ops.capacity.datasets import read_prompts

PROMPTS = ["Hello, world; again", 'Say "naïve"\n\ntwice', "12", "a\tb | c"]


def table(header=("id", "prompt"), **csv_options):
    rows = [header, *((n, prompt)[-len(header) :] for n, prompt in enumerate(PROMPTS))]
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n"} | csv_options).writerows(rows)
    return text.getvalue()


def lines(entries):
    return "".join(json.dumps(entry, ensure_ascii=False) + "\n" for entry in entries)


SAME = {
    "plain.csv": table(),
    "semicolons.csv": table(delimiter=";"),
    "excel.csv": "sep=;\n" + table(delimiter=";") + ";\n;\n",
    "titled.CSV": "Our calls, December\n\n" + table(("id", " Question ")),
    "tabs.tsv": table(delimiter="\t"),
    "one-column.csv": table(("text",)),
    "one-column-semicolons.csv": table(("text",), delimiter=";"),
    "blank-rows.csv": "\n" + table(lineterminator="\n,\n\n"),
    "strings.json": json.dumps(PROMPTS),
    "objects.json": json.dumps([{"id": 1, "instruction": prompt, "input": ""} for prompt in PROMPTS], indent=1),
    "wrapped.json": json.dumps({"name": "x", "data": [{"prompt": prompt} for prompt in PROMPTS]}),
    "columns.json": json.dumps({"id": [1, 2, 3, 4], "prompt": PROMPTS}),
    "sharegpt.json": json.dumps([{"conversations": [{"from": "human", "value": prompt}]} for prompt in PROMPTS]),
    "lines.json": lines({"prompt": prompt} for prompt in PROMPTS),
    "blank-lines.jsonl": lines({"text": prompt} for prompt in PROMPTS).replace("\n", "\n \n"),
    "chats.jsonl": lines({"messages": [{"role": "system"}, {"role": "user", "content": p}]} for p in PROMPTS),
}


@pytest.mark.parametrize("name", SAME)
def test_every_way_to_save_them_gives_the_same_prompts(name, tmp_path):
    for encoding, newline in (("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")):
        (path := tmp_path / name).write_text(SAME[name], encoding, newline=newline)
        assert read_prompts(path) == PROMPTS


def test_text_parquet_and_a_named_column(tmp_path):
    (path := tmp_path / "a.txt").write_bytes(b"\xef\xbb\xbfone, two\r\n\r\n  \r\nthree")
    assert read_prompts(path) == ["one, two", "three"]
    parquet.write_table(
        pyarrow.table({"prompt": ["x"] * 4 + [""], "Frage": [*PROMPTS, None]}), path := tmp_path / "a.parquet"
    )
    assert read_prompts(path, "frage") == PROMPTS and read_prompts(path) == ["x"] * 4
    (path := tmp_path / "a.csv").write_text(table(("prompt", "Frage"), delimiter=";"))
    assert read_prompts(path, "Frage") == PROMPTS


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", table(("id", "Frage"), delimiter=";"), r"choose one of \['id', 'Frage'\] with --column"),
        ("a.csv", "id,prompt\n1,a\n2,b, and c\n", "line 3 has more cells"),
        ("a.csv", "id,prompt\n1,a\n2,\n", "line 3 has nothing"),
        ("a.csv", 'id,prompt\n1,"a\n2,b\n', "line 2 has unbalanced quotes"),
        ("a.csv", "prompt,prompt\na,b\n", "several columns"),
        ("a.csv", "Prompts, December\nid,question\n1,a\n", "line 2 could be the header"),
        ("a.csv", "Prompts\n\nid;Frage\n1;a\n2;b\n", "could be a title"),
        ("a.csv", "Prompts;\nid;Frage\n1;a\n2;b\n", "could be a title"),
        ("a.csv", "id,query,type\n1,a,text\n2,b,code\n", "line 1 could be the header"),
        ("a.csv", "prompt\n", "no prompts"),
        ("a.csv", "", "no prompts"),
        ("a.csv", "prompt\nnaïve".encode("cp1252"), "as UTF-8"),
        ("a.jsonl", '{"prompt": "a"}\n\n{"text": "b"}\n', "line 3 has no column 'prompt'"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": \n', "line 2 is not JSON"),
        ("a.json", '[{"prompt": 5}]', "entry 1 has 5"),
        ("a.json", '["a",]', "not JSON"),
        ("a.parquet", "prompt\na", "as Parquet"),
        ("a.xlsx", "", "must end in one of"),
    ],
)
def test_a_file_that_is_wrong_or_ambiguous_names_the_cause(name, content, cause, tmp_path):
    (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(StartupError, match=cause):
        read_prompts(path)
