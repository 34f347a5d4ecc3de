"""Tool calls and reasoning through a whole pool."""

import json
import os
import re
import signal
from contextlib import nullcontext
from dataclasses import asdict, replace

import jsonschema
import pytest

from shardstep import Chat, Client, InvalidRequest, Pool, Sampling
from shardstep.cluster.batch.job import run_job
from shardstep.cluster.batch.spec import JobSpec
from support.pools import PROCESSORS, SCHEMA, serving
from support.replies import tool
from support.scripted import AFTER_TOOL, AFTER_USER, WEATHER, saying, scripted_model

ASK = [{"role": "user", "content": "What is the weather in Paris?"}]
GREEDY = Sampling(temperature=0, logprobs=1)


@pytest.fixture(scope="module")
def agent(ray_runtime, tmp_path_factory):
    """Off its script, the model is a random one."""
    with Pool(scripted_model(tmp_path_factory.mktemp("agent")), page_size=4, logits_processors=PROCESSORS) as pool:
        yield pool


def test_a_model_without_a_known_format_refuses_tools_and_names_the_way_out(pool):
    with pytest.raises(InvalidRequest, match="response_template") as caught:
        pool.submit(Chat(ASK, [WEATHER]))
    assert caught.value.param == "tools"


@pytest.mark.slow
def test_a_tool_loop_takes_a_prefix_hit_on_its_first_turn(agent):
    first = agent.submit(Chat(ASK, [WEATHER]), GREEDY).result()
    (choice,) = first.choices
    assert (choice.reasoning, choice.text, choice.finish_reason) == (
        "I need the weather.",
        "Let me look.",
        "tool_calls",
    )
    assert [(call.name, call.arguments) for call in choice.tool_calls] == [("get_weather", '{"city": "Paris"}')]
    assert first.usage.reasoning_tokens == 2
    said = {"content": choice.text, "reasoning_content": choice.reasoning, "tool_calls": choice.tool_calls}
    messages = [*ASK, {"role": "assistant", **said}, {"role": "tool", "content": "Sunny"}]
    second = agent.submit(Chat(messages, [WEATHER]), GREEDY).result()
    assert (second.choices[0].text, second.choices[0].finish_reason) == ("It is sunny.", "stop")
    assert second.usage.cached_tokens > first.usage.prompt_tokens


@pytest.mark.slow
def test_a_client_and_a_batch_job_get_the_pools_calls(agent, tmp_path):
    chat, sampling = Chat(ASK, [WEATHER]), Sampling(temperature=0, seed=1)
    expected = agent.submit(chat, sampling).result()
    with serving(agent) as service, Client(service.address) as client:
        result = client.submit(chat, sampling).result()
    assert (result.choices, result.usage.reasoning_tokens) == (expected.choices, 2)
    row = {"messages": ASK, "tools": [WEATHER]}
    lines = [row | {"seed": 1}, {"custom_id": "a", "url": "/v1/chat/completions", "body": row}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    job = JobSpec(str(tmp_path / "in.jsonl"), str(tmp_path / "out.jsonl"), agent._driver.options, sampling)
    run_job(job, lambda: nullcontext(agent._driver))
    own, openai = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert own["choices"] == [asdict(expected.choices[0])]
    (call,) = openai["response"]["body"]["choices"][0]["message"]["tool_calls"]
    assert call["function"] == {"name": "get_weather", "arguments": '{"city": "Paris"}'}


@pytest.mark.slow
def test_a_random_models_forced_calls_are_valid(agent):
    chat = Chat(ASK, [tool("f", SCHEMA, strict=True)], "required", parallel_tool_calls=False)
    result = agent.submit(chat, Sampling(temperature=100, n=16, seed=1, max_reasoning_tokens=5)).result()
    for choice in result.choices:
        (call,) = choice.tool_calls
        jsonschema.validate(json.loads(call.arguments), SCHEMA)
    assert len({choice.tool_calls[0].id for choice in result.choices}) == 16


@pytest.mark.slow
def test_a_rank_that_is_killed_inside_arguments_or_reasoning_changes_nothing(agent):
    calling, thinking = Chat(ASK, [tool("f", SCHEMA)], "f"), Chat(ASK)
    quick = [
        saying(agent, calling, "<tool_call>", temperature=100, seed=2, logprobs=1),
        saying(agent, thinking, "<think>" + "x" * 200, max_reasoning_tokens=90, max_tokens=100, seed=3, logprobs=1),
    ]
    quick[1] = replace(quick[1], ignore_eos=True)
    expected = [result.choices for result in agent.generate([calling, thinking], quick)]
    slow = [replace(each, processor_args={**each.processor_args, "slow": {"seconds": 0.005}}) for each in quick]
    handles = [agent.submit(*each) for each in zip((calling, thinking), slow, strict=True)]
    next(chunk for chunk in handles[0] if any(piece.arguments for piece in chunk.tool_calls))
    os.kill(agent.status().workers[0].pid, signal.SIGKILL)
    assert [handle.result().choices for handle in handles] == expected and agent.status().restarts == 1
    assert expected[0][0].finish_reason == "tool_calls" and expected[1][0].reasoning == "x" * 90


@pytest.mark.slow
def test_a_model_that_stops_inside_its_reasoning_still_answers(ray_runtime, tmp_path):
    script = {AFTER_USER: ["<think>", "It is sunny."], AFTER_TOOL: ["</think>", "Sunny!"]}
    with Pool(scripted_model(tmp_path, script)) as pool:
        for regex in (None, "[A-Z][a-z]{4}!"):
            (choice,) = pool.submit(Chat(ASK, [WEATHER]), replace(GREEDY, max_tokens=40, regex=regex)).result().choices
            assert (choice.reasoning, choice.finish_reason) == ("It is sunny.", "stop")
            assert re.fullmatch(regex or "It is sunny[.]", choice.text)
