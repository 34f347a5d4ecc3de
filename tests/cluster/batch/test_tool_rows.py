"""Reasoning and tool calls in a job's output, and the jobs that began before rows could have tools."""

import io
import json

import pyarrow.parquet as pq

from shardstep import Result, Sampling
from shardstep.cluster.api.results import Choice, ToolCall, Usage
from shardstep.cluster.batch.lines import LineWriter
from shardstep.cluster.batch.parquet_output import write_parquet
from shardstep.cluster.batch.rows import Row
from support.models import edit_json

CALL = {"index": 0, "id": "call_1", "name": "f", "arguments": "{}"}
CHAT = {"messages": [{"role": "user", "content": "a"}]}


def test_reasoning_and_calls_are_in_json_lines_and_parquet_and_a_call_need_not_fit_the_answers_schema():
    choice = Choice(
        index=0, text="", reasoning="Hm.", tool_calls=[ToolCall(**CALL)], token_ids=[1], finish_reason="tool_calls"
    )
    result = Result(request_id="", choices=[choice], usage=Usage(reasoning_tokens=1))
    row = Row("in", 1, sampling=Sampling(json_schema="{}"), is_openai=False)
    lines = [LineWriter(None, 0, False, knows_tools).write(row, [result], 0) for knows_tools in (True, False)]
    write_parquet(lambda: iter(lines), file := io.BytesIO())
    for found in (*map(json.loads, lines), *pq.read_table(file).to_pylist()):
        assert (found["choices"][0]["reasoning"], found["choices"][0]["tool_calls"]) == ("Hm.", [CALL])
        assert (found["usage"]["reasoning_tokens"], found["error"]) == (1, None)


def test_a_job_in_which_rows_with_tools_failed_resumes(batch, tmp_path, caplog):
    content = json.dumps(CHAT) + "\n" + json.dumps(CHAT | {"template_args": {"a": 1}})
    _, (first, _) = batch(content)
    (tmp_path / "out.jsonl").write_text(json.dumps(first) + "\n")
    edit_json(tmp_path / "out.jsonl.resume/job.json", rows="of another reading")
    assert batch(content)[0] == 1 and "gives other rows" in caplog.text
    edit_json(tmp_path / "out.jsonl.resume/job.json", knows_tools=False)
    assert batch(content)[0] == 0 and "(1 reused, 1 computed" in caplog.text


def test_a_template_file_may_move_but_it_and_the_overrides_may_not_change(batch, tmp_path, caplog):
    for name, text in {"a": "{{ messages }}", "moved": "{{ messages }}", "other": "{{ messages }}!"}.items():
        (tmp_path / name).write_text(text)
    runs = [("a", "{}"), ("moved", "{}"), ("other", "{}"), ("a", '{"rms_norm_eps": 1}')]
    codes = [batch(json.dumps(CHAT), "--chat-template", name, "--config-overrides", each)[0] for name, each in runs]
    assert codes == [0, 0, 1, 1] and "chat_template was" in caplog.text and "config_overrides was" in caplog.text
