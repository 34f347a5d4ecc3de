"""Files as people have them."""

import bz2
import datetime
import gzip
import io
import json
import lzma
from contextlib import closing
from decimal import Decimal
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardstep import Sampling, ShardstepError
from shardstep.cluster.batch.formats.detect import read_records
from shardstep.cluster.batch.formats.records import Source
from shardstep.cluster.batch.inputs import read_input
from shardstep.cluster.batch.locations import Location
from shardstep.cluster.batch.rows import RowReader
from shardstep.cluster.batch.shards import find_shards
from shardstep.cluster.batch.spec import InputFlags
from shardstep.cluster.batch.spool import Spool
from shardstep.cluster.cli import main as cli
from support.memory import in_own_process, traced

HI = {"role": "user", "content": "it's 1 2"}
ROWS = [
    {"id": "a", "prompt": ' hé, "you";\\ [x]\n{two} ', "top_p": 0.5},
    {"id": "b", "prompt": "007", "top_p": None},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'id,prompt,top_p\na," hé, ""you"";\\ [x]\n{two} ",0.5\nb,007,\n'
SEMICOLONS = 'id;prompt;top_p\na;" hé, ""you"";\\ [x]\n{two} ";0,5\nb;007;\n'


SHEET = [list(ROWS[0]), *(list(row.values()) for row in ROWS)]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def parquet(rows, metadata=None):
    pq.write_table(pa.Table.from_pylist(rows, metadata=metadata), file := io.BytesIO())
    return file.getvalue()


def arrow(rows, new_writer=pa.ipc.new_stream):
    table = pa.Table.from_pylist(rows)
    with new_writer(file := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, max_chunksize=1)
    return file.getvalue()


def workbook(*sheets):
    book = openpyxl.Workbook(write_only=True)
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


def read(name, content=None, **flags):
    if content is not None:
        write(name, content)
    shards = find_shards(Location.of(name), Location.of("out.jsonl"))
    with closing(Spool()) as spool:
        read_input(shards, RowReader(Sampling(), InputFlags(**flags)), spool)
        return [row for _, row in spool.rows()]


def prompts(*arguments, **flags):
    return [row.error or row.prompts[0] for row in read(*arguments, **flags)]


def name_of(value):
    """Some files hold the time at which they were made, and a test's name must not."""
    return "bytes" if isinstance(value, bytes) else repr(value)[:40]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *[("in.jsonl", LINES.encode(encoding)) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32")],
        *[("in.jsonl", LINES.replace("}\n", ending)) for ending in ("}\r\n", "}\r", "}\n\n  \n", "}\n\N{BOM}")],
        ("in.jsonl", LINES.rstrip()),
        ("in.jsonl", LINES.replace('"prompt"', '"Prompt"')),
        ("in.json", LINES),
        ("in", LINES),
        ("in.jsonl.gz", gzip.compress(LINES.encode())),
        ("in.jsonl.zst", pa.compress(LINES.encode(), "zstd", asbytes=True)),
        ("in.jsonl.bz2", bz2.compress(LINES.encode())),
        ("in.csv.xz", lzma.compress(CSV.encode())),
        ("in.jsonl", LINES.replace("null", "NaN")),
        ("in.json", json.dumps(ROWS)),
        ("in.json", json.dumps(ROWS)[:-1] + ",\n]"),
        ("in.json", json.dumps(ROWS).replace("}, {", "\n},\n{")),
        ("in.jsonl", json.dumps(ROWS, indent=1).encode("utf-16")),
        ("in.csv", CSV),
        ("IN.CSV", gzip.compress(CSV.encode("utf-8-sig"))),
        ("in.csv", CSV.replace("top_p\n", "top_p\r\n").replace("5\n", "5\r\n,,\r\n\r\n").encode("utf-16")),
        ("in.csv", "Prompts, December\n\n" + CSV),
        ("in.csv", "Prompt,,\n" + CSV),
        ("in.csv", "Prompt,December,\n\n" + CSV),
        ("in.csv", CSV.replace("id,prompt,top_p", "ID,Prompt ,Top P")),
        ("in.csv", CSV.replace("\nb,", "\nid,prompt,top_p\nb,")),
        ("in.csv", SEMICOLONS),
        ("in.csv", "sep=;\n" + SEMICOLONS),
        ("in.tsv", SEMICOLONS.replace('"";', "#").replace(";", "\t").replace("#", '"";')),
        *[("in.csv", CSV.replace("007,", f"007,{missing}")) for missing in ("NA", "nan", "NULL", "\\N")],
        ("in.csv", "Report,December,2030\n" + CSV),
        ("in.xlsx", workbook(SHEET)),
        ("in.xlsx", workbook([["Read me"]], [["Prompt"], [], *SHEET, [], [None, ""]])),
        ("in.arrow", arrow(ROWS)),
        ("in.feather", arrow(ROWS, pa.ipc.new_file)),
        ("in.parquet", parquet(ROWS)),
        ("in.parquet", parquet([ROWS[0] | {"top_p": Decimal("0.50")}, ROWS[1]])),
        ("in.data", parquet([ROWS[0], ROWS[1] | {"top_p": float("nan")}])),
    ],
    ids=name_of,
)
def test_the_way_a_file_was_saved_changes_nothing(name, content):
    found = [(row.id, row.prompts, row.sampling, row.extra, row.error) for row in read(name, content)]
    assert found == [(row["id"], [row["prompt"]], Sampling(top_p=row["top_p"]), {}, None) for row in ROWS]


@pytest.mark.parametrize(
    ("name", "content", "flags", "expected"),
    [
        ("in.csv", 'prompt\r\nHallo, du; ja\r\nNA\r\n"a,""b"\r\n', {}, ["Hallo, du; ja", "NA", 'a,"b']),
        ("in.csv", "Prompts, December\n\nprompt,topic\na,b\n", {}, ["a"]),
        ("in.csv", "Report,December\nprompt,topic\na,b\n", {"prompt_field": "prompt"}, ["a"]),
        ("in.csv", "prompt\ncafé\n".encode("cp1252"), {"encoding": "cp1252"}, ["café"]),
        ("in.csv", 'id,prompt\n1,"C:\\"\n', {}, ["C:\\"]),
        ("in.txt", "id\tprompt\n1\ta\n", {"format": "tsv"}, ["a"]),
        ("in.txt", "id\tprompt\n1\ta\n", {"format": "txt"}, ["id\tprompt", "1\ta"]),
        ("in.txt", "a\n", {"template": "Q: {text}"}, ["Q: a"]),
        ("in.json", '[\n "a",\n "b"\n]', {}, ["a", "b"]),
        ("in.jsonl", '"a"\n"b"\n', {}, ["a", "b"]),
        ("in.csv", f'messages\n"{[HI, HI]}"\n'.replace('"it', '""it').replace('2"', '2""'), {}, [[HI, HI]]),
        ("in.xlsx", workbook([["chat"], [f"[{HI}\n {HI}]"]]), {"prompt_field": "chat"}, [[HI, HI]]),
        ("in.xlsx", workbook([["chat"], [str([HI])]]), {"template": "{chat}"}, [str([HI])]),
        ("in.csv", "Questions\n\nprompt\na\n", {}, ["a"]),
        ("in.csv", "Questions\nprompt\na\n", {"prompt_field": "prompt"}, ["a"]),
        ("in.csv", "prompt\nBe clear, prompt, and polite\n", {}, ["Be clear, prompt, and polite"]),
        ("in.txt", "Hello, you\n1,000 ways, or so\n", {}, ["Hello, you", "1,000 ways, or so"]),
        ("in.jsonl", json.dumps({"Messages": [HI], "stop": ["a"]}), {}, [[HI]]),
        ("in.jsonl", '{"ids": [1, 2], "tags": ["a"]}', {"prompt_field": "ids"}, [[1, 2]]),
        ("in.csv", "token_ids\n[ 1 22  3]\n", {}, [[1, 22, 3]]),
    ],
    ids=name_of,
)
def test_prompts_are_read_as_their_writer_meant(name, content, flags, expected):
    assert prompts(name, content, **flags) == expected


@pytest.mark.parametrize(
    ("cell", "stop"),
    [
        *[(cell, ["five", "END"]) for cell in ("['five', 'END']", "['five' 'END']", "('five', 'END')")],
        ('["NA"]', ["NA"]),
        ("NA", None),
        ("12", "12"),
    ],
)
def test_a_stop_cell_is_a_list_where_it_spells_one(cell, stop):
    assert read("in.csv", f"prompt;stop\na;{cell}\n")[0].sampling.stop == stop


def test_messages_that_datasets_stored_as_json_are_chats():
    messages = pa.ListArray.from_arrays([0, 1], pa.array([json.dumps(HI)], pa.json_()))
    pq.write_table(pa.table({"messages": messages}), "in.parquet")
    assert prompts("in.parquet") == [[HI]]


def test_the_index_that_pandas_keeps_in_parquets_metadata_is_a_column():
    index = {"kind": "range", "name": "id", "start": 10, "stop": 14, "step": 2}
    content = parquet([{"prompt": "a"}] * 2, {"pandas": json.dumps({"index_columns": [index]})})
    assert [row.id for row in read("in.parquet", content)] == [10, 12]


@pytest.mark.parametrize("source", ["set", "set/**/*.parquet"])
def test_partition_folders_are_columns_and_hidden_files_are_no_rows(source):
    folders = ["temperature=0/lang=en%2Fus", "temperature=1.5/lang=__HIVE_DEFAULT_PARTITION__"]
    for folder in (*folders, ".ipynb_checkpoints", "_temporary/0"):
        write(f"set/{folder}/part-0.parquet", parquet([{"prompt": "a"}]))
    found = [(row.sampling.temperature, row.extra) for row in read(source)]
    assert found == [(0, {"lang": "en/us"}), (1.5, {"lang": None})]
    assert prompts("set/.ipynb*/*") == ["a"]


def test_a_folder_that_datasets_saved_is_read_one_split_at_a_time():
    files = {"data-00000-of-00001.arrow": arrow(ROWS), "cache-1f.arrow": arrow(ROWS)}
    for name, content in (files | {"state.json": "{}", "dataset_info.json": "{}"}).items():
        write(f"set/test/{name}", content)
    write("set/dataset_dict.json", '{"splits": ["test", "train"]}')
    assert [row.id for row in read("set/test")] == ["a", "b"]
    with pytest.raises(ShardstepError, match="Name one of them, as in set/test"):
        read("set")


@pytest.mark.parametrize("other", ["b.xlsx", "a.feather", "notes.txt", "a.csv.zst"])
def test_a_folder_whose_files_may_not_all_be_shards_is_refused_until_a_glob_names_them(other):
    write("set/a.csv", CSV)
    write(f"set/{other}", "")
    with pytest.raises(ShardstepError, match=f"set/{other}.* Name the shards with a glob"):
        read("set")
    assert len(read("set/*.csv")) == 2


@in_own_process
def test_an_array_is_never_held_whole():
    write("in.json", json.dumps([{"prompt": "a" * 10_000}] * 3000))
    with traced() as memory, open("in.json", "rb") as file:
        assert sum(not record.error for record in read_records(Source(file, "in.json"))) == 3000
    assert memory.peak < Path("in.json").stat().st_size / 3


def test_plain_text_has_a_prompt_a_line_with_its_spaces():
    rows = read("in.txt", '\N{BOM} a, b \r\n\r\n{"x": 1}\n\t"c"')
    assert [(row.line, *row.prompts) for row in rows] == [(1, " a, b "), (3, '{"x": 1}'), (4, '\t"c"')]


@pytest.mark.parametrize(
    "prompts",
    [['"Whole"', '"Hi," she said', '5" disk'], ['"Open', "plain", '6 ft 2"', '"Whole"'], ['"a \\"b\\" c"', "plain"]],
)
def test_tsv_without_quoting_keeps_its_quotes(prompts):
    rows = read("in.tsv", "id\tprompt\n" + "".join(f"{number}\t{text}\n" for number, text in enumerate(prompts)))
    assert [row.prompts[0] for row in rows] == prompts


def test_parquets_padding_and_nanoseconds_spoil_no_row():
    hi, at = {"role": "user", "content": "hi"}, pa.scalar(1_700_000_000_123_456_789, pa.timestamp("ns"))
    rows = [
        {"messages": [hi | {"name": None}], "prompt": "", "logit_bias": {str(i): 1}, "at": {"x": [at]}}
        for i in range(2)
    ]
    found = [(row.prompts, row.sampling.logit_bias, row.extra) for row in read("in.parquet", parquet(rows))]
    assert found == [([[hi]], {str(i): 1}, {"at": {"x": ["2023-11-14 22:13:20.123456789"]}}) for i in range(2)]


def test_cells_spell_lists_flags_and_messages():
    (row,) = read(
        "in.csv", 'messages,stop,ignore_eos,max_tokens,note\n"[{""role"":""user"",""content"":""a""}]",[END],TRUE,8,1\n'
    )
    assert (row.prompts, row.extra) == ([[{"role": "user", "content": "a"}]], {"note": "1"})
    assert row.sampling == Sampling(stop="[END]", ignore_eos=True, max_tokens=8)


@pytest.mark.parametrize(
    ("name", "content", "line", "cause"),
    [
        ("in.csv", "id,prompt\n1,a\n2,Hello, world\n3,b\n", 3, "must be in double quotes"),
        ("in.csv", "id,prompt,note\n1,a,\n2,Hello, world,\n3,b,\n", 3, "4 cells and the header has 3"),
        ("in.csv", 'messages\n"[{""role"":""user"",""content"":""a""}]"\nHi\n[1]\n', 3, "must be a list of messages"),
        ("in.xlsx", workbook([["prompt"], ["a"], ["=A2"], [42]]), 3, "'=A2' and no value"),
        ("in.xlsx", workbook([["prompt"], ["a"], ["#REF!"], ["b"]]), 3, "'#REF!' and no value"),
        ("in.csv", 'id,prompt\n1,a\n2,"open\n3,b\n', 3, "not closed"),
        ("in.csv", "id,prompt\n1,é\n2,".encode() + b"\xff\n3,b\n", 3, "not valid UTF-8"),
        ("in.csv", "prompt,temprature\na,\nb,0.5\nc,\n", 3, "looks like the sampling field temperature"),
        ("in.json", '[{"prompt": "a"}, "oops", {"prompt": "b"}]', 2, "must be a JSON object"),
        ("in.json", '[{"prompt": "a"},\n{"prompt": oops}, {"prompt": "b"}]', 2, "not valid JSON"),
        ("in.csv", 'id,prompt\n1,a\n2,Explain printf("a\\"b", x)\n3,b\n', 3, "must be in double quotes"),
        ("in.jsonl", '[INFO] Saved\n{"prompt": "a"}\n{"prompt": "b"}\n', 1, "not valid JSON"),
        ("in.jsonl", '[1]\n{"prompt": "a"}\n{"prompt": "b"}\n', 1, "must be a JSON object"),
    ],
    ids=name_of,
)
def test_a_bad_row_spoils_no_other(name, content, line, cause):
    rows = read(name, content)
    (bad,) = [row for row in rows if row.error]
    assert (len(rows), bad.line) == (3, line) and cause in bad.error


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("in.csv", "question,answer\na,b\n", "--prompt-field"),
        ("in.csv", "question,kind\nWhat?,chat\nA poem,prompt\na,b\n", "on line 1, or on line 3"),
        ("in.csv", "type,text\nprompt,What?\n", "on line 1, or on line 2"),
        ("in.csv", "type,text\r\r\nprompt,What?\r\r\nanswer,That\r\r\n", "on line 1, or on line 3"),
        ("in.csv", 'id,text\n1,"Write a\nprompt\nfor me"\n', "has no column prompt"),
        ("in.csv", 'id,prompt\n1,"Say \\"hi\\" to me"\n', "as Spark does"),
        ("in.csv", 'id,prompt\n1,"Say \\", and no more"\n', "as Spark does"),
        ("in.tsv", 'id\tprompt\n1\t"Say \\"hi\\"\nto me"\n', "as Spark does"),
        ("in.csv", "type,text\nnote,\nprompt,Hi\n", "on line 1, or on line 3"),
        ("in.xlsx", workbook([["type", "text"], ["note"], ["prompt", "Hi"]]), "on line 1, or on line 3"),
        ("in.csv", 'type,text\nsystem,"Be\nbrief"\nprompt,Hi\n', "on line 1, or on line 4"),
        ("in.csv", "word\nlate\nprompt\nquick\n", "on line 1, or on line 3"),
        ("in.csv", ",word\n0,prompt\n1,quick\n", "on line 1, or on line 2"),
        ("in.csv", "text\nBe clear, prompt, and polite\nBye\n", "on line 1, or on line 2"),
        ("in.tsv", "id\ttags\n1\tkind,prompt,cheap\n2\tslow\n", "on line 1, or on line 2"),
        *[("in.csv", f'id{mark}text\n1{mark}"Use\nid,prompt,x\nas keys"\n', "has no column prompt") for mark in ",;"],
        ("in.txt", "question,answer\nWhy?,because\n", "--format csv"),
        *[(name, "prompt\ncafé\n".encode("cp1252"), "line 2. Save it as UTF-8") for name in ("in.csv", "in.tsv")],
        ("in.txt", "Hello\ncafé\n".encode("cp1252"), "--encoding cp1252"),
        ("in.txt", "id\tquestion\r\n1\tWhat?\r\n".encode("utf-16"), "--format tsv"),
        ("in.csv.txt", CSV, "--format csv"),
        ("in.jsonl.txt", LINES, "--format json"),
        ("in.json", '{"id":{"0":1,"1":2},"prompt":{"0":"a","1":"b"}}', 'orient="records"'),
        ("in.json", json.dumps({"messages": {"0": [HI]}}), 'orient="records"'),
        ("in.json", '{"prompt": ["a", "b"]}', "a whole table in one object"),
        ("in.json", CSV, "none can be read"),
        ("in.json", f"```json\n{json.dumps(ROWS)}\n```", "at character 1 of '```json'"),
        ("in.xlsx", workbook(SHEET, SHEET), "several sheets"),
        ("in.xlsx", workbook([["question"], ["a"]]), "--prompt-field"),
        ("in.zip", workbook(SHEET), "is a zip archive"),
        *[(name, "\n", "has no rows") for name in ("in.jsonl", "in.csv", "in.txt")],
        ("in.csv", "prompt\n", "has no rows"),
        ("in.json", "[]", "has no rows"),
        ("in.jsonl.zst", pa.compress(LINES.encode(), "zstd", asbytes=True)[:-9], "Cannot read in.jsonl.zst"),
        ("in.csv", "prompt,Prompt\na,b\n", "two columns named 'prompt'"),
        ("in.csv", CSV.encode("utf-16-le"), "UTF-16 without a BOM"),
        ("in.json", json.dumps(ROWS)[:-9], "cut short"),
        ("in.json", json.dumps({"data": ROWS}, indent=1), "spread over lines"),
        ("in.jsonl.gz", gzip.compress(LINES.encode())[:-20], "Cannot read in.jsonl.gz"),
        ("in.parquet", parquet(ROWS)[:-20], "Cannot read in.parquet"),
        ("in.doc", "Hello", "no ending that tells its format"),
    ],
    ids=name_of,
)
def test_a_file_that_cannot_be_told_is_refused_and_nothing_is_made(caplog, tmp_path, name, content, cause):
    write(name, content)
    assert cli.run(["batch", name, "out.jsonl", "--model", "never/loaded"]) == 1
    assert cause in caplog.text and [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize("source", ["shards", "shards/", "shards/part-*"])
def test_shards_are_read_in_the_order_of_their_numbers(run, tmp_path, source):
    (tmp_path / "shards").mkdir()
    files = {"part-10.csv": "id,prompt\nx,c\n", "part-2.jsonl": '{"id": "x", "prompt": "b"}', "_SUCCESS": ""}
    for name, content in files.items():
        (tmp_path / "shards" / name).write_text(content)
    for _ in range(2):  # The output is not taken for a shard.
        assert run(source, "shards/part-out.jsonl") == 3
    rows = [json.loads(line) for line in (tmp_path / "shards/part-out.jsonl").read_bytes().splitlines()]
    assert [(row["source"], row["line"]) for row in rows] == [("shards/part-2.jsonl", 1), ("shards/part-10.csv", 2)]
    assert "of line 2 is also that of line 1 of 'shards/part-2.jsonl'" in rows[1]["error"]["message"]
    assert run("shards", "again.jsonl") == 3 and (tmp_path / "again.jsonl").read_bytes().count(b"\n") == 2


def test_parquet_out_has_what_json_lines_have(run, tmp_path):
    day = datetime.date(2020, 1, 2)
    rows = [{"id": 1, "prompt": "ab", "day": day, "tags": ["x"], "score": 1.5}, {"id": 2, "prompt": ""}]
    (tmp_path / "in.parquet").write_bytes(parquet(rows))
    for target in ("out.jsonl", "out.parquet"):
        assert run("in.parquet", target, "--seed", "1", "--logprobs", "2", "--prompt-logprobs", "1") == 3
    lines = [json.loads(line) for line in (tmp_path / "out.jsonl").read_bytes().splitlines()]
    assert lines[0]["extra"] == {"day": "2020-01-02", "tags": ["x"], "score": 1.5}
    lines[0]["extra"]["tags"] = '["x"]'
    lines = [line | {"text": line["choices"][0]["text"] if line["choices"] else None} for line in lines]
    assert json.loads(json.dumps(pq.read_table(tmp_path / "out.parquet").to_pylist(maps_as_pydicts="strict"))) == lines
