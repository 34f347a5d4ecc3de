"""Files as people have them."""

import datetime
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardstep import Sampling
from shardstep.cluster.batch.formats import json_rows
from shardstep.cluster.batch.formats.detect import read_records
from shardstep.cluster.batch.formats.records import Source
from shardstep.cluster.batch.rows import RowReader

ROWS = [
    {"id": "a", "prompt": ' hé, "you";\\ [x]\n{two} ', "top_p": 0.5},
    {"id": "b", "prompt": "007", "top_p": None},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'id,prompt,top_p\na," hé, ""you"";\\ [x]\n{two} ",0.5\nb,007,\n'
SEMICOLONS = 'id;prompt;top_p\na;" hé, ""you"";\\ [x]\n{two} ";0,5\nb;007;\n'


def parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


def read(name, content):
    reader = RowReader(Sampling())
    file = io.BytesIO(content.encode() if isinstance(content, str) else content)
    return [reader.read(name, record) for record in read_records(Source(file, name, reader.prompt_names))]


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
        ("in.json", json.dumps(ROWS)),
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
        ("in.parquet", parquet(ROWS)),
        ("in.data", parquet([ROWS[0], ROWS[1] | {"top_p": float("nan")}])),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_the_way_a_file_was_saved_changes_nothing(name, content):
    found = [(row.id, row.prompts, row.sampling, row.extra, row.error) for row in read(name, content)]
    assert found == [(row["id"], [row["prompt"]], Sampling(top_p=row["top_p"]), {}, None) for row in ROWS]


@pytest.mark.parametrize("chunk", range(1, 12))
def test_an_array_is_split_wherever_its_chunks_end(monkeypatch, chunk):
    monkeypatch.setattr(json_rows, "_CHUNK_CHARACTERS", chunk)
    assert [json.loads(text) for text in json_rows._split_array(io.StringIO(json.dumps(ROWS * 2)))] == ROWS * 2


def test_plain_text_has_a_prompt_a_line_with_its_spaces():
    rows = read("in.txt", '\N{BOM} a, b \r\n\r\n{"x": 1}\n\t"c"')
    assert [(row.line, *row.prompts) for row in rows] == [(1, " a, b "), (3, '{"x": 1}'), (4, '\t"c"')]


@pytest.mark.parametrize(
    "prompts", [['"Whole"', '"Hi," she said', '5" disk'], ['"Open', "plain", '6 ft 2"', '"Whole"']]
)
def test_tsv_without_quoting_keeps_its_quotes(prompts):
    rows = read("in.tsv", "id\tprompt\n" + "".join(f"{number}\t{text}\n" for number, text in enumerate(prompts)))
    assert [row.prompts[0] for row in rows] == prompts


def test_parquets_padding_and_nanoseconds_spoil_no_row():
    hi, at = {"role": "user", "content": "hi"}, pa.scalar(1_700_000_000_123_456_789, pa.timestamp("ns"))
    rows = [{"messages": [hi | {"name": None}], "prompt": "", "logit_bias": {str(i): 1}, "at": at} for i in range(2)]
    found = [(row.prompts, row.sampling.logit_bias, row.extra) for row in read("in.parquet", parquet(rows))]
    assert found == [([[hi]], {str(i): 1}, {"at": "2023-11-14 22:13:20.123456789"}) for i in range(2)]


def test_cells_spell_lists_flags_and_messages():
    (row,) = read(
        "in.csv", 'messages,stop,ignore_eos,max_tokens,note\n"[{""role"":""user"",""content"":""a""}]",[END],TRUE,8,1\n'
    )
    assert (row.prompts, row.extra) == ([[{"role": "user", "content": "a"}]], {"note": "1"})
    assert row.sampling == Sampling(stop="[END]", ignore_eos=True, max_tokens=8)


@pytest.mark.parametrize(
    ("name", "content", "line", "cause"),
    [
        ("in.csv", "prompt\na\nHello, world\nb\n", 3, "must be in double quotes"),
        ("in.csv", 'id,prompt\n1,a\n2,"open\n3,b\n', 3, "not closed"),
        ("in.csv", "id,prompt\n1,a\n2,é\n3,b\n".encode("cp1252"), 3, "not valid UTF-8"),
        ("in.csv", "prompt,temprature\na,\nb,0.5\nc,\n", 3, "looks like the sampling field temperature"),
        ("in.json", '[{"prompt": "a"}, {"prompt": oops}, {"prompt": "b"}]', 2, "not valid JSON"),
        ("in.jsonl", '[1]\n{"prompt": "a"}\n{"prompt": "b"}\n', 1, "must be a JSON object"),
    ],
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
        ("in.csv", "prompt,Prompt\na,b\n", "two columns named 'prompt'"),
        ("in.csv", CSV.encode("utf-16-le"), "UTF-16 without a BOM"),
        ("in.json", json.dumps(ROWS)[:-9], "cut short"),
        ("in.json", json.dumps({"data": ROWS}, indent=1), "spread over lines"),
        ("in.jsonl.gz", gzip.compress(LINES.encode())[:-20], "Cannot read in.jsonl.gz"),
        ("in.parquet", parquet(ROWS)[:-20], "Cannot read in.parquet"),
        ("in.doc", "Hello", "no ending that tells its format"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_file_that_cannot_be_told_is_refused_and_nothing_is_made(batch, caplog, tmp_path, name, content, cause):
    assert batch(content, source=name) == (1, [])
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
    assert json.loads(json.dumps(pq.read_table(tmp_path / "out.parquet").to_pylist(maps_as_pydicts="strict"))) == lines
