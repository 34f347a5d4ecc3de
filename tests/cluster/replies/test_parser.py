"""From a reply's tokens to its reasoning, text and calls, in every format."""

import json
import random
import re
from itertools import pairwise

import pytest

from shardstep import Chat, InvalidRequest
from shardstep.cluster.replies.parser import ReplyParser
from support.replies import ASK, CALLS, EXAMPLES, SPELLINGS, TOOLS, bench_for, markers_of

every_format = pytest.mark.parametrize("name", EXAMPLES)
every_spelling = pytest.mark.parametrize("spelling", SPELLINGS)
CALL = '<tool_call>\n{"name": "edit", "arguments": {"line": 1}}\n</tool_call>'


def parts(choice):
    return choice.reasoning, choice.text, [(call.name, json.loads(call.arguments)) for call in choice.tool_calls]


def expected(name):
    example = EXAMPLES[name]
    return example.reasoning, example.text, CALLS[: example.num_calls]


@every_format
@every_spelling
def test_a_reply_as_its_model_writes_it_is_allowed_and_streams_its_parts(name, spelling):
    bench = bench_for(name, spelling)
    token_ids = iter([*bench.encode(EXAMPLES[name].reply), bench.eos])
    result, chunks = bench.run(Chat(ASK, TOOLS), lambda allowed: next(token_ids))
    (choice,) = result.choices
    assert (parts(choice), choice.finish_reason) == (expected(name), "tool_calls")
    pieces = [piece for chunk in chunks for piece in chunk.tool_calls if piece.index == 0]
    assert "".join(piece.arguments for piece in pieces) == choice.tool_calls[0].arguments and len(pieces) > 20
    assert [piece.name for piece in pieces if piece.id] == ["edit"]


@every_format
@every_spelling
def test_any_cutting_of_a_reply_gives_the_same_parts(name, spelling):
    bench, generator = bench_for(name, spelling), random.Random(0)
    plan, marked = bench.resolve(Chat(ASK, TOOLS))[2], EXAMPLES[name].reply
    for token_id, mark in bench.syntax.marks.items():
        marked = marked.replace(bench.syntax.whole_tokens[token_id], mark)
    for count in [0, *(generator.randrange(len(marked) // 2) for _ in range(30))]:
        cuts = [0, *sorted(generator.sample(range(len(marked)), count)), len(marked)]
        parser = ReplyParser(plan, 0, bench.tokenizer.special_names)
        news = [*(parser.add(marked[start:end]) for start, end in pairwise(cuts)), parser.finish("", False)]
        pieces = [piece for new in news for piece in new.calls]
        calls = [
            (first.name, json.loads("".join(piece.arguments for piece in pieces if piece.index == first.index)))
            for first in pieces
            if first.name
        ]
        assert ("".join(new.reasoning for new in news), "".join(new.text for new in news), calls) == expected(name)


@every_format
def test_a_reply_that_is_cut_anywhere_gives_length_with_no_half_call_and_no_marker(name):
    bench, (reasoning, text, calls) = bench_for(name), expected(name)
    token_ids = bench.encode(EXAMPLES[name].reply)
    for count in range(1, len(token_ids) + 1, 4):
        (choice,) = bench.hear(token_ids, max_tokens=count).choices
        assert choice.finish_reason == "length" and parts(choice)[2] == calls[: len(choice.tool_calls)]
        assert reasoning.startswith(choice.reasoning) and text.startswith(choice.text.strip("\n"))
        assert not any(marker in choice.text + choice.reasoning for marker in markers_of(name))


@every_spelling
@pytest.mark.parametrize(
    ("opening", "reply", "reasoning", "text"),
    [
        ("", "<think>\nHm\n</think>\n\n    x = 1\n", "Hm", "    x = 1\n"),
        ("", "\n  No thought <thin", "", "\n  No thought <thin"),
        ("", "<think>Never done\n", "Never done", ""),
        ("", "<think>A <tool_call> is a tag</think>So is </think>", "A <tool_call> is a tag", "So is </think>"),
        ("<think>\n", "Hm</think>\n\nYes", "Hm", "Yes"),
        ("<think></think>", "\nYes", "", "Yes"),
        ("<think></think>", "</think>\n\nYes", "", "Yes"),
    ],
)
def test_reasoning_is_set_apart_wherever_the_prompt_leaves_off(spelling, opening, reply, reasoning, text):
    chat = Chat(ASK, template_args={"opening": opening})
    (choice,) = bench_for("hermes", spelling).hear(reply, chat).choices
    hidden = "<tool_call>|</think>" if spelling == "special" else "(?!)"
    assert (choice.reasoning, choice.text) == (re.sub(hidden, "", reasoning), re.sub(hidden, "", text))


@pytest.mark.parametrize(
    ("said", "reasoning", "text"),
    [("<think>So", "\n far", "Yes"), ("<think>So</think>It", "", "\n far</think>Yes"), ("It", "", "\n far</think>Yes")],
)
def test_a_continued_message_goes_on_where_it_stopped(said, reasoning, text):
    chat = Chat([*ASK, {"role": "assistant", "content": said}], continue_last=True)
    assert parts(bench_for("hermes").hear("\n far</think>Yes", chat).choices[0]) == (reasoning, text, [])


@every_spelling
def test_channels_give_reasoning_and_text_without_tools_too(spelling):
    reply = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>Yes"
    for chat in (Chat(ASK), Chat(ASK, TOOLS)):
        result = bench_for("harmony", spelling).hear(reply, chat)
        assert (parts(result.choices[0]), result.usage.reasoning_tokens) == (("Hm", "Yes", []), 2)


def test_with_tools_an_answer_in_reasoning_that_is_never_closed_is_the_text_too():
    hear = bench_for("hermes").hear
    assert parts(hear("<think>\nIt is sunny.\n").choices[0]) == ("It is sunny.", "It is sunny.", [])
    assert hear("<think>It is sunny.", max_tokens=4).choices[0].text == hear(f"<think>So {CALL}").choices[0].text == ""


def test_text_around_calls_is_kept_and_white_space_alone_is_not():
    hear = bench_for("hermes").hear
    assert hear(f"First\n{CALL}\n  then\n{CALL}\n").choices[0].text == "First\n\n  then"
    assert hear(f" \n{CALL}\n {CALL} ").choices[0].text == ""
    assert hear("No call\n\n").choices[0].text == "No call\n\n"


def test_a_marker_that_has_a_token_is_text_when_it_is_spelled_out():
    bench = bench_for("hermes")
    assert parts(bench.hear([each for character in CALL for each in bench.encode(character)]).choices[0]) == (
        "",
        CALL,
        [],
    )


def test_with_tools_no_special_token_can_hide_a_marker_or_begin_another_turn():
    allows, chat = bench_for("hermes", "text").allows, Chat(ASK, TOOLS)
    assert allows("<tool and", chat) and not allows("<tool<pad>_call>", chat)


def test_json_that_names_no_tool_is_llamas_text():
    reply = '{"name": "Ann", "parameters": 3}'
    assert parts(bench_for("llama").hear(reply).choices[0]) == ("", reply, [])


def test_stop_strings_cut_only_the_text():
    hear = bench_for("hermes").hear
    (choice,) = hear(f"<think>a line</think>To li{CALL}", stop=["line", "}"]).choices
    assert (parts(choice), choice.finish_reason) == (("a line", "To li", [("edit", {"line": 1})]), "tool_calls")
    (choice,) = hear(f"<think>a line</think>A line{CALL}", stop="line").choices
    assert (parts(choice), choice.finish_reason) == (("a line", "A ", []), "stop")


def test_a_stop_token_inside_a_call_leaves_it_out():
    bench = bench_for("hermes")
    (choice,) = bench.hear(CALL + CALL.replace("1", "2"), stop_token_ids=bench.encode("2")).choices
    assert (parts(choice)[2], choice.finish_reason) == ([("edit", {"line": 1})], "stop")


@pytest.mark.parametrize(
    ("name", "pattern"), [("hermes", r"call_\w{24}"), ("mistral", "[A-Za-z0-9]{9}"), ("kimi", r"functions\.\w+:\d")]
)
def test_ids_repeat_for_a_seeded_request_and_differ_between_calls_and_turns(name, pattern):
    def calls(messages):
        return bench_for(name).hear(EXAMPLES[name].reply, Chat(messages, TOOLS), seed=1).choices[0].tool_calls

    first = calls(ASK)
    second = calls([*ASK, {"role": "assistant", "content": "", "tool_calls": first}, {"role": "tool", "content": "1"}])
    assert first == calls(ASK) and len({call.id for call in first + second}) == 4
    assert all(re.fullmatch(pattern, call.id) for call in first + second)


@every_spelling
@pytest.mark.parametrize("name", ["hermes", "gemma", "harmony"])
@pytest.mark.parametrize(("limit", "reasoning"), [(0, ""), (3, "Hmé"), (4, "Hmé"), (5, "Hméa")])
def test_reasoning_ends_at_its_limit_after_a_whole_character(name, spelling, limit, reasoning):
    bench = bench_for(name, spelling)
    start, answer = bench.syntax.format.reasoning.open, "<|channel|>final<|message|>" * (name == "harmony") + "Yes"
    for chat in (Chat(ASK), Chat(ASK, TOOLS)):
        result = bench.hear(start + reasoning + answer, chat, max_reasoning_tokens=limit)
        assert parts(result.choices[0]) == (reasoning, "Yes", [])
        assert result.usage.reasoning_tokens == len(reasoning.encode())


def test_a_model_with_channels_cannot_reason_again_after_the_limit():
    thought, allows = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant", bench_for("harmony").allows
    assert allows(f"{thought}<|channel|>final<|message|>Yes", Chat(ASK), max_reasoning_tokens=2)
    assert not allows(f"{thought}{thought}<|channel|>final<|message|>Yes", Chat(ASK), max_reasoning_tokens=2)


def test_the_limit_leaves_alone_reasoning_that_has_ended_or_never_began():
    hear = bench_for("hermes", "text").hear
    for reply in ("<think>a</think>A long answer", "A long answer"):
        assert hear(reply, Chat(ASK), max_reasoning_tokens=10).choices[0].text == "A long answer"
    assert bench_for("llama").resolve(Chat(ASK), max_reasoning_tokens=4)[1].rule.runs_on_host is False
    with pytest.raises(InvalidRequest, match="needs a chat"):
        hear("", "text", max_reasoning_tokens=4)


def test_other_prompts_and_plain_chats_are_not_parsed():
    assert bench_for("hermes").hear("<think>a</think>b", "text").choices[0].text == "<think>a</think>b"
    assert bench_for("llama").resolve(Chat(ASK))[2] is None
