"""Every format and way of saving gives the clean rows, or an error that names the cause."""

import csv
import gzip
import io
import json
import sys
import tracemalloc

import pytest

from mylib import DataError
from mylib.finetuning.data import files, json_files, read

PAIRS = [
    ("What is 2+2, roughly?", "NA"),
    ('Agent "Bond"; number?', "007"),
    ("Café\nline two", "null"),
]
DICTS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in DICTS)


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


CHATS = [[user(prompt), assistant(completion)] for prompt, completion in PAIRS]


def as_csv(rows=PAIRS, header=("prompt", "completion"), separator=","):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows([header, *rows])
    return text.getvalue()


@pytest.fixture
def load(tmp_path):
    """Reads data, or with `content` a file of that name."""

    def load(data, content=None, **options):
        if content is not None:
            data = tmp_path / data
            data.write_bytes(content.encode() if isinstance(content, str) else content)
        return read(data, folder=tmp_path / "scratch", **options)

    return load


def chats(rows):
    return [row.messages for row in rows]


SAVED = {
    "plain.jsonl": JSONL,
    "bom and crlf.JSONL": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "joined.jsonl": JSONL.replace("\n", "\n\ufeff") + "{}\nnull\n",
    "utf16.jsonl": JSONL.encode("utf-16"),
    "zipped.jsonl.gz": gzip.compress(JSONL.encode()),
    "lines.json": JSONL,
    "lines.txt": JSONL,
    "array.json": json.dumps(DICTS, indent=2),
    "array.jsonl": json.dumps(DICTS),
    "wrapped.json": json.dumps({"version": 1, "data": DICTS}),
    "bare.jsonl": "\n".join(map(json.dumps, CHATS)),
    "sharegpt.json": json.dumps(
        [
            {"Conversations": [{"from": "human", "value": a}, {"from": "gpt", "value": b}]}
            for a, b in PAIRS
        ]
    ),
    "plain.csv": as_csv(),
    "plain.tsv": as_csv(separator="\t"),
    "excel.csv": "\ufeffsep=;\r\n" + as_csv(separator=";").replace("\n", "\r\n") + ";\r\n",
    "unicode text.txt": as_csv(separator="\t").encode("utf-16"),
    "titled.csv": "Questions,\n\n" + as_csv(header=(" Question", "ANSWER ", "", "")),
    "indexed.csv": as_csv([(i, *pair) for i, pair in enumerate(PAIRS)], ("", "input", "output")),
    "twice.csv": as_csv(PAIRS[:1]) + as_csv(PAIRS[1:]),
    "json cells.csv": as_csv([[json.dumps(chat)] for chat in CHATS], ["messages"]),
    "python cells.csv": as_csv([[repr(chat)] for chat in CHATS], ["messages"]),
    "list cells.csv": as_csv([[json.dumps([each]) for each in chat] for chat in CHATS]),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_gives_the_clean_rows(load, name):
    rows = load(name, SAVED[name])
    assert chats(rows) == CHATS
    assert (len(rows), rows.origin, rows.digest) == (3, name, load(DICTS).digest)


def test_other_content_has_another_digest(load):
    texts = [["ab", "c"], ["a", "bc"], ["abc"], ["c", "ab"]]
    assert len({load([{"text": text} for text in each]).digest for each in texts}) == 4
    assert load(DICTS).digest != load(DICTS[::-1]).digest


def test_rows_keep_their_lines_and_what_was_skipped_is_said(load):
    rows = load("a.csv", "My data\n" + as_csv([*PAIRS, (), PAIRS[0]], ("prompt", "answer", "id")))
    assert [row.place for row in rows] == [f"a.csv, line {line}" for line in (3, 4, 5, 8)]
    assert rows.notes == (
        "The header of a.csv is at line 2. What is above it was skipped.",
        "Columns that aren't used: 'id'.",
        "Empty rows skipped: 1 (at a.csv, line 7).",
    )


@pytest.mark.parametrize("chunk", [1, 7, 50])
def test_json_is_read_across_the_ends_of_its_buffer(load, monkeypatch, chunk):
    monkeypatch.setattr(json_files, "_CHUNK", chunk)
    rows = load("a.json", json.dumps([row | {"score": -1.5e-7} for row in DICTS], indent=1))
    assert chats(rows) == CHATS
    assert [row.place for row in rows] == [f"a.json, line {line}" for line in (2, 7, 12)]


def test_a_code_page_is_given_and_not_guessed(load):
    content = as_csv(PAIRS[:1] * 5000 + PAIRS[2:]).encode("cp1252")
    with pytest.raises(DataError, match=r'a.csv, line 5002 isn\'t valid UTF-8.*encoding="cp1252"'):
        load("a.csv", content)
    assert chats(load("a.csv", content, encoding="cp1252"))[-1] == CHATS[2]
    assert chats(load("a.csv", "\ufeff" + as_csv(), encoding="utf-8")) == CHATS
    with pytest.raises(DataError, match="encoding='ansi-ish' is unknown"):
        load("a.csv", content, encoding="ansi-ish")


def test_odd_cells(load):
    assert chats(load("a.csv", 'prompt, completion\nHi, "a, b"\n')) == [
        [user("Hi"), assistant("a, b")]
    ]
    assert [row.text for row in load("a.tsv", "text\na, b\n")] == ["a, b"]
    assert [len(row.text) for row in load("a.csv", "text\n" + "x" * 200_000)] == [200_000]
    assert chats(load([{"prompt": "1-1?", "completion": 0}]))[0][1] == assistant("0")


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def chat_file(*messages):
    return lines({"messages": CHATS[0]}, {"messages": list(messages)})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL + '{"prompt": "x", \n' + JSONL, "a.jsonl, line 4 isn't valid JSON"),
        ("a.jsonl", JSONL + '{"prompt": "x', "a.jsonl, line 4 isn't valid JSON"),
        ("a.json", json.dumps(DICTS)[:-1], "line 1 opens a list that never closes"),
        ("a.json", '{"text": {"0": "a"}}', 'orient="records"'),
        ("a.json", json.dumps({"train": DICTS, "test": DICTS}), "both 'train' and 'test'"),
        ("a.jsonl", JSONL + '"words"', "line 4 is 'words', where a row"),
        ("a.jsonl", JSONL + '{"prompt": "x"}', "line 4 has the columns 'prompt', which don't"),
        ("a.jsonl", JSONL + '{"text": "x"}', "line 4 .* unlike the prompt rows"),
        ("a.jsonl", lines({"prompt": "x", "completion": {"a": 1}}), "store it as a string"),
        ("a.jsonl", '{"text": "\\ud83d"}', "line 1 has half of a character"),
        ("a.jsonl", chat_file(user("x")), "line 2 has nothing to learn"),
        (
            "a.jsonl",
            chat_file(user("x"), assistant(" ")),
            "line 2 has an empty answer in message 2",
        ),
        ("a.jsonl", chat_file({"role": "usr", "content": "x"}), "line 2 has the role 'usr'"),
        ("a.jsonl", chat_file({"role": "user"}), "line 2 has no content in message 1"),
        ("a.jsonl", chat_file(user([{"type": "image"}])), "line 2 has a part of type 'image'"),
        ("a.csv", as_csv() + "x,\n" * 7, "line 6 has nothing to learn(.|\n)*7 of 10 rows"),
        ("a.csv", as_csv() + "x,y,z\n", "line 6 has 3 cells, and the header names 2"),
        ("a.csv", as_csv() + 'x,"y\nz,w\n', "line 6 has a quotation mark out of place"),
        ("a.csv", "id,type\n1,text\n2,more\n", "header at a.csv, line 1 has the columns 'id'"),
        ("a.csv", "Title\nFrage;Antwort\na;b\n", "line 2 has the columns 'Frage', 'Antwort'"),
        ("a.csv", "prompt,answer,answer\na,b,c\n", "two columns named 'answer'"),
        ("a.csv", "messages\n[{oops\n", "line 2 .* isn't valid JSON"),
        ("a.csv", "prompt,completion\n", "no rows to train on in a.csv"),
        ("a.csv", b"PK\x03\x04\xff", "holds no text, but a spreadsheet"),
        ("a.txt", " \n", "no rows to train on in a.txt"),
        ("a.xlsx", "x", "Save it as one of .jsonl"),
        ("a.parquet", "x", "a.parquet can't be read as Parquet"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-20], "a.jsonl.gz can't be read"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_bad_file_is_explained(load, name, content, message):
    with pytest.raises(DataError, match=message):
        load(name, content)


@pytest.mark.parametrize(
    "names", ["prompt answer output", "instruction input output text", "messages prompt response"]
)
def test_each_fix_for_ambiguous_columns_works(load, names):
    row = {name: CHATS[0] if name == "messages" else name for name in names.split()}
    with pytest.raises(DataError, match="more than one way") as caught:
        load([row])
    fixes = [json.loads(fix.partition("}")[0] + "}") for fix in str(caught.value).split("=")[1:]]
    assert len({load([row], columns=fix).digest for fix in fixes}) == 2


def test_columns_named_by_the_user(load):
    content = as_csv([(*pair, "x") for pair in PAIRS], ("Frage", "Antwort", "system"))
    assert chats(load("a.csv", content, columns={"prompt": "frage", "output": "Antwort"})) == CHATS
    assert chats(load([{"Q": "a", "answer": "b"}], columns={"prompt": "Q"})) == [
        [user("a"), assistant("b")]
    ]
    pair = {"prompt": "Frage", "completion": "Antwort"}
    for columns, message in [
        (pair | {"prompt": "Frag"}, "has no column 'Frag'. It has 'Frage'"),
        (pair | {"system": "Sys"}, "No row of a.csv has the column 'Sys'"),
        ({"Frage": "prompt"}, "can't have the key 'Frage'"),
        (pair | {"text": "system"}, "don't go together"),
        (["Frage"], "must be a dict"),
    ]:
        with pytest.raises(DataError, match=message):
            load("a.csv", content, columns=columns)


def test_instructions_and_prompts_become_turns(load):
    first = {"Instruction": "Add.", "Input": "1 2", "Output": "3", "System Prompt": "Be brief."}
    rows = load([first, {"instruction": "Hi", "output": "Hello"}])
    assert rows.kind == "instruction"
    assert chats(rows) == [
        [{"role": "system", "content": "Be brief."}, user("Add.\n\n1 2"), assistant("3")],
        [user("Hi"), assistant("Hello")],
    ]
    prompt = [user("a"), assistant("b"), user("c")]
    rows = load(
        [{"prompt": prompt, "completion": [*start, assistant("d")]} for start in ([], prompt)]
    )
    assert rows.kind == "chat"
    assert chats(rows) == [[user("a"), assistant("b", weight=0), user("c"), assistant("d")]] * 2


def tool_row(name, arguments, spell=lambda value: value):
    call = {"type": "function", "function": {"name": name, "arguments": spell(arguments)}}
    result = {"role": "tool", "content": "5"}
    messages = [user("Go"), assistant("", tool_calls=[call]), result, assistant("Done")]
    return {"messages": messages, "tools": spell([{"name": name}])}


TOOL_ROWS = [tool_row("add", {"b": 2, "a": 3}), tool_row("find", {"word": "x"})]


def test_tool_calls_in_each_spelling(load):
    expected = [(row["messages"], row["tools"]) for row in TOOL_ROWS[:1]]
    openai = tool_row("add", {"b": 2, "a": 3}, json.dumps)
    openai["messages"][1]["content"] = None
    call = '{"name": "add", "arguments": {"b": 2, "a": 3}}'
    turns = {"human": "Go", "function_call": call, "observation": "5", "gpt": "Done"}
    sharegpt = {"conversations": [{"from": a, "value": b} for a, b in turns.items()]}
    for row in (TOOL_ROWS[0], openai, sharegpt | {"tools": '[{"name": "add"}]'}):
        assert [(each.messages, each.tools) for each in load([row])] == expected


@pytest.mark.parametrize("data", [DICTS, TOOL_ROWS], ids=["pairs", "tools"])
def test_tables_give_the_same_rows(load, tmp_path, data):
    import datasets
    import pandas as pd
    import pyarrow as pa
    import pyarrow.parquet

    table = pa.Table.from_pylist(data)
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    dataset = datasets.Dataset.from_list(data)
    tables = [table, tmp_path / "a.parquet", pd.DataFrame(data), iter(data)]
    tables.append(table.to_pandas(integer_object_nulls=True))  # Its lists are numpy arrays.
    tables += [dataset, dataset.with_format("numpy"), dataset.to_iterable_dataset()]
    assert [load(each).digest for each in tables] == [load(data).digest] * len(tables)


def test_a_bad_table_is_explained(load):
    import pandas as pd

    for dtype in (object, "string"):
        frame = pd.DataFrame([*DICTS, {"prompt": "x"}], dtype=dtype)
        with pytest.raises(DataError, match="the DataFrame, row 3 has nothing to learn"):
            load(frame)
    for data, message in [({"train": DICTS}, "Pass one table"), (3, "type int"), ([], "no rows")]:
        with pytest.raises(DataError, match=message):
            load(data)


def test_parquet_without_pyarrow_gives_the_install_command(load, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(DataError, match="pip install pyarrow"):
        load("a.parquet", "x")


def test_folders_and_lists_of_files(load, tmp_path):
    folder = tmp_path / "data"
    (folder / ".cache").mkdir(parents=True)
    contents = {"a.jsonl": lines(DICTS[0]), "b.csv": as_csv(PAIRS[1:]), "README.md": "Hi"}
    for name, content in (contents | {"_SUCCESS": "", ".cache/c.json": "x"}).items():
        (folder / name).write_text(content)
    rows = load(folder)
    assert chats(rows) == chats(load([folder / "a.jsonl", str(folder / "b.csv")])) == CHATS
    assert f"Not read from {folder}: 'README.md'." in rows.notes
    for data, message in [
        ([folder, folder / "README.md"], "README.md is plain text, and a.jsonl, line 1 has an"),
        ([folder, folder / "b.csv"], "names a file twice"),
        ("someone/dataset", "no file or folder 'someone/dataset'"),
    ]:
        with pytest.raises(DataError, match=message):
            load(data)


def test_a_text_file_is_one_text(load, monkeypatch):
    monkeypatch.setattr(files, "_PIECE_LENGTH", 16)
    text = "Some words here.\n" + " " * 40 + "x" * 40 + " and the end\n"
    rows = load("a.txt", text.replace("\n", "\r\n"))
    assert (len(rows), "".join(row.text for row in rows)) == (1, text)
    assert rows.digest == load([{"text": text}]).digest


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.txt"])
def test_a_file_is_never_held_whole(load, tmp_path, name):
    texts = ["word " * 10_000] * 400
    content = {
        "a.jsonl": lambda: lines(*({"text": text} for text in texts)),
        "a.json": lambda: json.dumps([{"text": text} for text in texts]),
    }.get(name, lambda: "\n".join(["text", *texts]))
    size = (tmp_path / name).write_text(content())
    tracemalloc.start()
    try:
        load(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < size / 3
    finally:
        tracemalloc.stop()
