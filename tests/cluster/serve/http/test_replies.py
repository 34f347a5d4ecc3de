"""Replies as plain data, from results that the tests make with the pool's own detokeniser. No model runs."""

import json

import pytest
import transformers
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from shardstep import InvalidRequest, Sampling
from shardstep.cluster.api.results import Choice, Result
from shardstep.cluster.openai import logprobs
from shardstep.cluster.openai.bodies import COMPLETIONS
from shardstep.cluster.openai.calls import read_call
from shardstep.cluster.openai.encoding import Deferred, deferred_list, json_pieces, to_json
from shardstep.cluster.openai.replies import Reply
from shardstep.cluster.openai.reply_format import ReplyHead
from shardstep.cluster.text.detokenizer import Detokenizer
from shardstep.cluster.text.stops import StopFinder, Stops
from shardstep.cluster.text.tokenizer import Tokenizer
from support.memory import in_own_process, traced
from support.models import byte_tokenizer

WORDS = ["▁", "▁Hello", "▁world", "▁big", "▁E", "N", "D", "!"]
VOCABULARY = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *WORDS]
E_ACUTE = ["<0xC3>", "<0xA9>"]


def ids(*pieces):
    return [VOCABULARY.index(piece) for piece in pieces]


@pytest.fixture(scope="module")
def llama():
    """As Llama 2's: a space before the text, a BOS, and bytes for what the vocabulary lacks."""
    scores = [(piece, -1.0 if piece in WORDS else -100.0) for piece in VOCABULARY]
    backend = Backend(models.Unigram(scores, 0, byte_fallback=True))
    backend.normalizer, backend.pre_tokenizer = normalizers.NFC(), pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return Tokenizer(transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>"))


def answer(tokenizer, prompt, output, stop=(), echo=False):
    """The text and its offsets, which a stream of one token a chunk must give too."""
    call = read_call(COMPLETIONS, {"prompt": prompt, "logprobs": 0, "echo": echo}, Sampling())
    prompt_ids, chunks = tokenizer.encode(prompt), []
    detokenizer, stops = Detokenizer(tokenizer.decode, prompt_ids), StopFinder(Stops(stop, {}))
    for number, token_id in enumerate(output, 1):
        reason = "stop" if number == len(output) else None
        text = stops.add(token_id, detokenizer.add(token_id))[0]
        fields = {"token_ids": [token_id], "logprobs": [-1.0], "top_logprobs": [{}], "finish_reason": reason}
        chunks.append(Choice(index=0, text=text, **fields))
    fields = {"token_ids": output, "logprobs": [-1.0] * len(output), "top_logprobs": [{}] * len(output)}
    choice = Choice(index=0, text="".join(chunk.text for chunk in chunks), finish_reason="stop", **fields)
    scores = {"prompt_logprobs": [-1.0] * len(prompt_ids), "prompt_top_logprobs": [{}] * len(prompt_ids)}
    result, reply = Result(request_id="", choices=[choice], **scores), Reply(call, ReplyHead("", tokenizer, "", 0))
    (whole,) = json.loads(to_json(reply.whole([result], [(prompt, prompt_ids)])))["choices"]
    shared = logprobs.SharedPrompt(tokenizer, prompt, prompt_ids, echo, result)
    events = [json.loads(to_json(reply.events(0, chunk, shared)))[0]["choices"][0] for chunk in chunks]
    assert "".join(event["text"] for event in events) == whole["text"]
    for name, column in whole["logprobs"].items():
        assert [cell for event in events for cell in event["logprobs"][name]] == column
    return whole["text"], whole["logprobs"]["text_offset"]


@pytest.mark.parametrize(
    ("prompt", "echo", "text", "offsets"),
    [
        ("Hello world", False, " big!", [0, 4, 5]),
        (ids("<s>"), False, "big!", [0, 3, 4]),
        ("Hello world", True, "Hello world big!", [0, 0, 5, 11, 15, 16]),
        (ids("<s>", "▁Hello", "</s>", "▁world"), True, "Hello world big!", [0, 0, 5, 5, 11, 15, 16]),
        ("<s> Hello</s> world", True, "<s> Hello</s> world big!", [0, 3, 9, 13, 19, 23, 24]),
        ("Helloé world", True, "Helloé world big!", [0, 0, 5, 5, 6, 12, 16, 17]),
        ("Hello e\u0301 world", True, "Hello e\u0301 world big!", [0, 0, 5, 6, 6, 7, 14, 18, 19]),
    ],
)
def test_offsets_index_the_text_with_a_tokeniser_that_adds_a_space_and_a_bos(llama, prompt, echo, text, offsets):
    assert answer(llama, prompt, ids("▁big", "!", "</s>"), echo=echo) == (text, offsets)


def test_bytes_share_their_characters_offset_and_special_tokens_take_no_room(llama):
    assert answer(llama, "Hello", ids(*E_ACUTE, "<s>", "▁world")) == ("é world", [0, 0, 1, 1])


def test_no_offset_is_past_the_text_that_a_stop_string_leaves(llama):
    output = ids("▁E", "N", "!", "▁E", "N", "D")
    assert answer(llama, "Hello", output, stop=["END"]) == (" EN! ", [0, 2, 3, 4, 5, 5])


def test_offsets_count_the_replacement_for_an_invalid_byte():
    tokenizer = Tokenizer(byte_tokenizer())
    first_byte, _, letter = tokenizer.encode("éx")
    assert answer(tokenizer, "é<eos>", [first_byte, letter], echo=True) == ("é<eos>\ufffdx", [0, 0, 1, 6, 7])


@in_own_process
def test_an_echo_is_encoded_once_for_all_choices_and_the_reply_is_never_whole_in_memory():
    tokenizer, prompt, encoded, encode = Tokenizer(byte_tokenizer()), "a" * 640, [], logprobs.encode_items
    logprobs.encode_items = lambda items: encoded.append(len(items)) or encode(items)
    call = read_call(COMPLETIONS, {"prompt": prompt, "logprobs": 20, "echo": True, "n": 64}, Sampling())
    top = dict.fromkeys(range(20), -1.2345678)
    fields = {"text": "a", "token_ids": [64], "logprobs": [-1.0], "top_logprobs": [top], "finish_reason": "length"}
    scores = {"prompt_logprobs": [-1.0] * 640, "prompt_top_logprobs": [top] * 640}
    result = Result(request_id="", choices=[Choice(index=index, **fields) for index in range(64)], **scores)
    reply = Reply(call, ReplyHead("", tokenizer, "", 0)).whole([result], [(prompt, tokenizer.encode(prompt))])
    with traced() as memory:
        size = sum(map(len, json_pieces(reply)))
    assert sum(encoded) == 4 * (640 + 64) and memory.peak < size / 10


def test_a_reply_is_bounded_by_what_echo_choices_and_prompts_multiply():
    def check(lengths, **fields):
        read_call(COMPLETIONS, {"prompt": "a", **fields}, Sampling()).check_reply_size(lengths, 1 << 15)

    check([8000], echo=True, logprobs=20, n=32)
    check([8192] * 256, echo=True, logprobs=1, max_tokens=1)
    check([30_000] * 256, logprobs=5, max_tokens=1 << 30)
    with pytest.raises(InvalidRequest, match=r"10,773,504 tokens .* 8,016 tokens, times n=64, times 21") as caught:
        check([8000], echo=True, logprobs=20, n=64)
    assert caught.value.param == "logprobs"
    with pytest.raises(InvalidRequest, match="limit is 8,388,608"):
        check([10] * 256, logprobs=20, max_tokens=2000)


def test_deferred_values_are_spliced_into_strict_json():
    value = {"a": Deferred([b"1", b"2"]), "b": float("nan"), "c": deferred_list([b"1, 2", [b"3", b"4"]]), "d": "\ud800"}
    assert json.loads(to_json(value)) == {"a": 12, "b": None, "c": [1, 2, 34], "d": "\ud800"}
