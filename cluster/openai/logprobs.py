"""Logprobs in OpenAI's two shapes: a list of tokens for a chat, and four columns for a completion."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from functools import lru_cache
from itertools import chain, tee
from typing import Any, NamedTuple, TypeVar

from shardstep.cluster.api.results import Choice, Result
from shardstep.cluster.openai.encoding import Deferred, deferred_list, encode_items
from shardstep.cluster.openai.offsets import OffsetCounter, prompt_offsets
from shardstep.cluster.text.tokenizer import Tokenizer

T = TypeVar("T")

_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.
_TOKENS_PER_RUN = 64


class _Score(NamedTuple):
    token_id: int
    logprob: float | None
    alternatives: Mapping[int, float] | None
    offset: int


class SharedPrompt:
    """What the choices of one prompt have in common. The echo is encoded once, however many choices there are."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: Any, token_ids: list[int], echoes: bool, scored: Result | None
    ) -> None:
        self.token_ids = token_ids
        self.echo = "" if not echoes else prompt if isinstance(prompt, str) else tokenizer.decode(token_ids)
        self._columns: dict[str, Iterator[bytes]] = {}
        if echoes and scored and scored.prompt_logprobs and scored.prompt_top_logprobs:
            offsets = prompt_offsets(tokenizer, token_ids, self.echo, isinstance(prompt, str))
            scores = list(map(_Score, token_ids, scored.prompt_logprobs, scored.prompt_top_logprobs, offsets))
            self._columns = {name: tee(runs, 1)[0] for name, runs in _columns(tokenizer, scores).items()}

    def columns(self) -> dict[str, Iterator[bytes]]:
        """Every copy of a `tee` gets the runs that the first reader made."""
        return {name: copy(runs) for name, runs in self._columns.items()}


class CompletionLogprobs:
    """Builds the logprob columns of one choice, whole or chunk by chunk."""

    def __init__(self, tokenizer: Tokenizer, prompt: SharedPrompt) -> None:
        self._tokenizer = tokenizer
        self._echo = prompt.columns()
        self._length = len(prompt.echo)
        self._offsets = OffsetCounter(tokenizer, prompt.token_ids, self._length)
        self._held: list[_Score] = []

    def add(self, chunk: Choice) -> dict[str, Deferred]:
        """A token whose text is held back, as the possible start of a stop string, waits until its offset is sure."""
        self._length += len(chunk.text)
        self._held += [_Score(*score, self._offsets.add(score[0])) for score in _scores_of(chunk)]
        num_sure = bisect_right(self._held, self._length, key=lambda score: score.offset)
        scores, self._held = self._held[:num_sure], self._held[num_sure:]
        if chunk.finish_reason:
            scores += [score._replace(offset=self._length) for score in self._held]
        return {
            name: deferred_list(chain(self._echo.pop(name, ()), runs))
            for name, runs in _columns(self._tokenizer, scores).items()
        }


def chat_logprobs(tokenizer: Tokenizer, chunk: Choice) -> dict[str, Deferred]:
    def describe(token_id: int, logprob: float) -> dict[str, Any]:
        name, data = _spell(tokenizer, token_id)
        return {"token": name, "bytes": list(data), "logprob": max(logprob, _LEAST_LOGPROB)}

    def token(score: tuple[int, float, Mapping[int, float]]) -> dict[str, Any]:
        token_id, logprob, alternatives = score
        return describe(token_id, logprob) | {"top_logprobs": [describe(*pair) for pair in alternatives.items()]}

    return {"content": deferred_list(_runs(token, _scores_of(chunk)))}


def _scores_of(chunk: Choice) -> list[tuple[int, float, Mapping[int, float]]]:
    return list(zip(chunk.token_ids, chunk.logprobs or (), chunk.top_logprobs or (), strict=True))


def _columns(tokenizer: Tokenizer, scores: Sequence[_Score]) -> dict[str, Iterator[bytes]]:
    def own(score: _Score) -> float | None:
        return None if score.logprob is None else max(score.logprob, _LEAST_LOGPROB)

    def top(score: _Score) -> dict[str, float] | None:
        if score.logprob is None:
            return None
        by_name: dict[str, float] = {}
        for token_id, logprob in {**(score.alternatives or {}), score.token_id: score.logprob}.items():
            by_name.setdefault(_spell(tokenizer, token_id)[0], max(logprob, _LEAST_LOGPROB))
        return by_name

    return {
        "tokens": _runs(lambda score: _spell(tokenizer, score.token_id)[0], scores),
        "token_logprobs": _runs(own, scores),
        "top_logprobs": _runs(top, scores),
        "text_offset": _runs(lambda score: score.offset, scores),
    }


def _runs(describe: Callable[[T], object], scores: Sequence[T]) -> Iterator[bytes]:
    for start in range(0, len(scores), _TOKENS_PER_RUN):
        yield encode_items([describe(score) for score in scores[start : start + _TOKENS_PER_RUN]])


@lru_cache(maxsize=1 << 16)
def _spell(tokenizer: Tokenizer, token_id: int) -> tuple[str, bytes]:
    data = tokenizer.token_bytes(token_id)
    try:
        return data.decode() or f"token_id:{token_id}", data
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data), data
