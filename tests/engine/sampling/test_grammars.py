"""Masks on a rank, with a real vocabulary."""

import threading
from array import array

import numpy
import pytest
import torch
import transformers

from shardstep import Sampling
from shardstep.cluster.admission.grammar_compiler import GrammarCompiler
from shardstep.engine.core.history import History
from shardstep.engine.core.messages import RequestTag, Segment
from shardstep.engine.core.rule import SamplingRule
from shardstep.engine.errors import EngineError
from shardstep.engine.sampling import grammars as grammars_module
from shardstep.engine.sampling.adjust import LogitsAdjuster
from shardstep.engine.sampling.grammars import Grammars, Vocabulary, unpack
from support.models import EOS, SMOL, byte_tokenizer


def walk(grammars, grammar, count, choose=max):
    """Yields the allowed ids before each token of a new request."""
    history, rule = History([0], 1), SamplingRule(grammar=grammar)
    segment = Segment(0, 0, array("i"), [], rule, range(0), True, history, RequestTag())
    for _ in range(count):
        yield (allowed := numpy.flatnonzero(unpack(grammars.allowed(segment), grammars._vocabulary.size)).tolist())
        history.token_ids.append(choose(allowed))


def test_a_request_that_outgrows_its_lexer_fails_no_other_with_the_same_grammar():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    vocabulary = Vocabulary(tokenizer.backend_tokenizer.to_str(), len(tokenizer), (2,))
    grammar, _ = GrammarCompiler(vocabulary).grammar_of(Sampling(regex=r"(\w{1,40}\s?){1,400}"))
    grammars, word = Grammars(vocabulary), tokenizer.encode("international")[0]
    alone = list(walk(grammars, grammar, 4, lambda _: word))
    beside = walk(grammars, grammar, 4, lambda _: word)
    masks = [next(beside)]
    with pytest.raises(EngineError, match="cannot be held"):
        list(walk(grammars, grammar, 200, lambda _: word))
    assert [*masks, *beside] == alone == list(walk(grammars, grammar, 4, lambda _: word))


@pytest.mark.parametrize("size", [257, 258, 300])
def test_a_tokeniser_may_have_more_ids_than_the_model_or_fewer(size):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["aa", "aaa"])
    vocabulary = Vocabulary(tokenizer.backend_tokenizer.to_str(), size, (EOS,))
    grammar, _ = GrammarCompiler(vocabulary).grammar_of(Sampling(regex="a{3}"))
    (a,) = tokenizer.encode("a")
    masks = list(walk(Grammars(vocabulary), grammar, 4, min))
    assert (masks[0], masks[-1]) == ([token for token in (a, 257, 258) if token < size], [EOS])


def test_a_lexer_that_is_dropped_for_its_size_catches_up(monkeypatch):
    vocabulary = Vocabulary(byte_tokenizer().backend_tokenizer.to_str(), 257, (EOS,))
    grammar, _ = GrammarCompiler(vocabulary).grammar_of(Sampling(regex="[a-c]{2}-[0-9]x"))
    expected = list(walk(Grammars(vocabulary), grammar, 6))
    monkeypatch.setattr(grammars_module, "_BUILDING_SECONDS", -1)
    monkeypatch.setattr(grammars_module, "_MAX_BUILT_SECONDS", -1)
    grammars = Grammars(vocabulary)
    assert [mask for mask in walk(grammars, grammar, 6) if not grammars._compiled] == expected


def byte_grammars(regex, **fields):
    """A way to ask an adjuster for the ids that may follow an output. It gives None if the row is postponed."""
    tokenizer = byte_tokenizer()
    vocabulary = Vocabulary(tokenizer.backend_tokenizer.to_str(), 257, (EOS,))
    grammars, tag = Grammars(vocabulary), RequestTag()
    rule = SamplingRule(grammar=GrammarCompiler(vocabulary).grammar_of(Sampling(regex=regex))[0], **fields)

    def following(output):
        history, adjuster = History([0, *tokenizer.encode(output)], 1), LogitsAdjuster(grammars)
        segment, row = Segment(0, 0, history.token_ids, [], rule, range(0), True, history, tag), torch.zeros(1, 257)
        adjuster.budget.begin_step([segment])
        if adjuster.adjust(row, scores := row.clone(), {0: segment}, torch.zeros(1)):
            return None
        return tokenizer.decode((row + scores)[0].isfinite().nonzero()[:, 0])

    return grammars, following


def test_a_least_length_bans_the_end_only_while_the_grammar_can_go_on():
    stop_token_ids = array("i", [EOS])
    _, following = byte_grammars("a{1,3}|b", min_length=3, stop_token_ids=stop_token_ids)
    assert list(map(following, ("a", "aa", "b"))) == ["a", "a<eos>", "<eos>"]


def test_no_step_waits_for_a_costly_grammar_to_compile():
    grammars, following = byte_grammars("a|b", grammar_seconds=1.0)
    grammars._compiler.submit((gate := threading.Event()).wait, 10)
    assert [following(""), following("")] == [None, None]
    gate.set()
    grammars._compiler.shutdown()
    assert following("") == "ab"
