import random

import pytest
import tokenizers
import transformers
from tokenizers import decoders, normalizers, processors

from shardstep import InvalidRequest, Sampling
from shardstep.cluster.api.chat import Chat
from shardstep.cluster.api.checks import check_request
from shardstep.cluster.api.meter import Meter
from shardstep.cluster.text.detokenizer import Detokenizer
from shardstep.cluster.text.stops import StopFinder, Stops
from shardstep.cluster.text.tokenizer import Tokenizer
from shardstep.cluster.text.writer import ResultWriter
from shardstep.engine.core.messages import Admit, Sample
from shardstep.engine.core.rule import SamplingRule
from support.models import GPT2, byte_tokenizer

TEXT = "the cat  sat, 世界的猫 🎉🎉 naïve the\nend 界"
BOS = 1


def sentencepiece_style(template="{{ bos_token }}{{ messages[0].content }}"):
    """Spaces belong to the following word, unknown characters fall back to bytes, and a BOS is added."""
    pieces = ["<unk>", "<s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁thecas", "▁t", "▁th", "▁the"]
    merges = [("▁", "t"), ("▁t", "h"), ("▁th", "e")]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, merges, byte_fallback=True)
    )
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    backend.enable_truncation(5)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", chat_template=template)


@pytest.fixture(scope="module", params=["bytes", "gpt2", "sentencepiece"])
def tokenizer(request):
    makers = {"bytes": byte_tokenizer, "gpt2": lambda: transformers.AutoTokenizer.from_pretrained(GPT2)}
    return Tokenizer(makers.get(request.param, sentencepiece_style)())


def stream(tokenizer, prompt, output):
    detokenizer = tokenizer.detokenizer(prompt)
    return [*map(detokenizer.add, output), detokenizer.flush()]


def test_text_cut_at_any_token_keeps_its_spaces_and_characters_and_echoes_nothing(tokenizer):
    ids = tokenizer.encode(TEXT)
    for cut in range(1, len(ids)):
        chunks = stream(tokenizer, ids[:cut], ids[cut:])
        # A prompt that ends inside a character has said all before that character.
        said = next(text for end in range(cut, -1, -1) if "\ufffd" not in (text := tokenizer.decode(ids[:end])))
        said = max(said, tokenizer.decode(ids[:cut]).rstrip("\ufffd"), key=len)
        assert "".join(chunks) == TEXT[len(said) :], cut


def test_output_that_ends_inside_a_character_loses_and_repeats_nothing(tokenizer):
    prompt = tokenizer.encode("the")
    output = tokenizer.encode("the 猫猫🎉")[len(prompt) : -1]
    assert "".join(stream(tokenizer, prompt, output)).rstrip("\ufffd") == " 猫猫"


def test_a_special_token_between_words_keeps_the_space():
    tokenizer = Tokenizer(sentencepiece_style())
    _, the = tokenizer.encode("the")
    assert "".join(stream(tokenizer, [the], [BOS] * 40 + [the])) == " the"


def test_added_tokens_stream_to_what_they_decode_to():
    inner = byte_tokenizer()
    inner.add_tokens(["café", "<猫>", "a\ufffd"])
    tokenizer = Tokenizer(inner)
    output = tokenizer.encode("café <猫> a\ufffd 猫")
    assert "".join(stream(tokenizer, [70], output)) == inner.decode(output)


def test_random_bytes_stream_to_what_they_decode_to():
    tokenizer, rng = Tokenizer(byte_tokenizer()), random.Random(0)
    for _ in range(200):
        output = [rng.randrange(260) for _ in range(30)]
        output += [tokenizer.encode("猫")[-1]] * rng.randrange(40) + tokenizer.encode("猫🎉")
        assert "".join(stream(tokenizer, [70], output)) == tokenizer.decode(output)


@pytest.mark.parametrize("is_valid", [True, False])
def test_the_cost_of_a_token_does_not_grow_with_the_output(tokenizer, is_valid):
    lengths, ids = [], tokenizer.encode(TEXT * 100) if is_valid else tokenizer.encode("猫")[-1:] * 1000
    detokenizer = Detokenizer(lambda window: lengths.append(len(window)) or tokenizer.decode(window), ids[:1])
    for token_id in ids[1:]:
        detokenizer.add(token_id)
    assert max(lengths) < 30


def test_there_is_one_bos_by_every_route_and_nothing_is_truncated():
    tokenizer = Tokenizer(sentencepiece_style())
    routes = ["the " * 9, "<s>" + "the " * 9, Chat([{"role": "user", "content": "the " * 9}])]
    for ids in map(tokenizer.encode, routes):
        assert ids[0] == BOS and ids.count(BOS) == 1 and len(ids) > 9
    assert tokenizer.encode([5, 6]) == [5, 6] and tokenizer.encode([BOS, BOS]) == [BOS, BOS]


@pytest.mark.parametrize(
    ("template", "cause"), [(None, "no chat template"), ("{{ raise_exception('no such role') }}", "no such role")]
)
def test_messages_that_cannot_be_rendered_are_refused(template, cause):
    with pytest.raises(InvalidRequest, match=cause):
        Tokenizer(sentencepiece_style(template)).encode(Chat([{"role": "user", "content": "a"}]))


def test_stop_strings_are_found_however_the_text_is_cut():
    rng = random.Random(0)
    for _ in range(2000):
        stops = ["".join(rng.choices("ab", k=rng.randint(2, 5))) for _ in range(2)]
        finder, given, seen, has_stopped = StopFinder(Stops(stops, {})), "", "", False
        while not has_stopped and len(seen) < 12:
            piece = "".join(rng.choices("abc", k=rng.randint(0, 3)))
            text, has_stopped = finder.add(0, piece)
            given, seen = given + text, seen + piece
            assert has_stopped == any(stop in seen for stop in stops)
        assert given + finder.flush() == seen[: min((seen.find(stop) for stop in stops if stop in seen), default=None)]


def answer(tokenizer, prompt, output, **fields):
    """The choice that a request gets if the ranks report those tokens."""
    request = check_request(prompt, Sampling(**fields), None, 0, None, None)
    token_ids = tokenizer.encode(request.prompt)
    writer = ResultWriter(request, Admit(0, token_ids, len(token_ids), 999, SamplingRule()), tokenizer, Meter(), 0)
    for number, token_id in enumerate(output, 1):
        writer.add_token(0, Sample(token_id), "length" if number == len(output) else None, 0, lambda: None)
    return writer.buffer.read_result().choices[0]


def test_a_reply_has_the_text_that_transformers_decodes_and_a_completion_keeps_its_space():
    tokenizer = Tokenizer(reference := sentencepiece_style())
    for text in ("the cat", " the", "世界 the"):
        output = tokenizer.encode(text)[1:]
        assert answer(tokenizer, [{"role": "user", "content": "the"}], output).text == reference.decode(output) == text
        assert answer(tokenizer, "the", output).text == f" {text}"


@pytest.mark.parametrize(
    ("stop", "min_tokens", "text", "num_tokens"),
    [
        ("<|im_start|>", 0, "a\n", 3),
        ("<|im_start|>", 4, "a\nbc\n", 8),
        ("\n<|im_start|>user", 0, "a\nbc", 12),
        ("<|im_start|>x", 0, "a\nbc\nuser<|im_start|>!", None),
        ("<|im_start|>!", 0, "a\nbc\nuser", 25),
        ("<eos>c", 0, "a\nb", 6),
        ("bc", 0, "a\n", 6),
    ],
)
def test_a_stop_string_may_name_special_tokens_which_never_show_in_the_text(stop, min_tokens, text, num_tokens):
    (reference := byte_tokenizer()).add_special_tokens({"additional_special_tokens": ["<|im_start|>"]})
    output = reference.encode("a\n<|im_start|>b<eos>c\n<|im_start|>user<") + reference.encode("|im_start|>!")
    choice = answer(Tokenizer(reference), "a", output, stop=stop, min_tokens=min_tokens)
    assert (choice.text, choice.token_ids) == (text, output[:num_tokens])
    assert choice.finish_reason == ("stop" if num_tokens else "length")
