"""What a request changes in its logits before sampling: bias, penalties, banned stop tokens and users' processors.

They apply in that order, as in transformers. Every operation is on single elements, so none depends on the batch.
"""

from collections.abc import Sequence
from typing import Any

import numpy
import torch
from numpy.typing import ArrayLike, NDArray

from shardstep.engine.core.messages import Segment
from shardstep.engine.processors import make_processor


def needs_adjusting(segment: Segment) -> bool:
    rule = segment.rule
    return bool(rule.logit_bias or rule.processors or rule.has_penalties or _is_too_short(segment))


def adjust(scores: NDArray[numpy.float32], segments: dict[int, Segment]) -> dict[int, str]:
    """Change the given rows in place, all in one go. Returns an error for each row whose processor failed."""
    biased = {row: segment.rule.logit_bias for row, segment in segments.items() if segment.rule.logit_bias}
    with numpy.errstate(over="ignore", invalid="ignore"):
        if biased:
            entries = _entries({row: [token_id for token_id, _ in pairs] for row, pairs in biased.items()})
            scores[entries] += _floats([bias for pairs in biased.values() for _, bias in pairs])
        if penalised := {row: segment for row, segment in segments.items() if segment.rule.has_penalties}:
            _penalise(scores, penalised)
    if short := {row: segment.rule.stop_token_ids for row, segment in segments.items() if _is_too_short(segment)}:
        scores[_entries(short)] = -numpy.inf
    errors = {row: _process(scores[row], segment) for row, segment in segments.items() if segment.rule.processors}
    return {row: error for row, error in errors.items() if error}


def _penalise(scores: NDArray[numpy.float32], segments: dict[int, Segment]) -> None:
    """The repetition penalty counts the prompt and the output; the other two, only the output."""
    tallies = {row: segment.history.tally() for row, segment in segments.items()}
    entries = _entries({row: ids for row, (ids, _) in tallies.items()})
    counts = _floats(numpy.concatenate([counts for _, counts in tallies.values()]))
    rules = [segment.rule for segment in segments.values()]
    factors = _floats([(rule.repetition_penalty, rule.presence_penalty, rule.frequency_penalty) for rule in rules])
    repetition, presence, frequency = factors.repeat([len(ids) for ids, _ in tallies.values()], axis=0).T
    values = scores[entries]
    values = numpy.where(values < 0, values * repetition, values / repetition)
    scores[entries] = values - presence * (counts > 0) - frequency * counts


def _process(row: NDArray[numpy.float32], segment: Segment) -> str | None:
    token_ids, scores = torch.tensor([segment.history.token_ids.tolist()]), torch.from_numpy(row)[None]
    for path, arguments in segment.rule.processors:
        try:
            scores.copy_(make_processor(path, arguments)(token_ids, scores).reshape(scores.shape))
        except (Exception, SystemExit) as error:  # A user's code may do anything, and must harm only its own request.
            row[:] = numpy.nan
            cause = f"{type(error).__name__}: {error}"[:400]
            return f"The logits processor {path} failed: {cause}".encode(errors="backslashreplace").decode()
    return None


def _is_too_short(segment: Segment) -> bool:
    return segment.start + len(segment.token_ids) < segment.rule.min_length


def _entries(ids_of_row: dict[int, Sequence[int]]) -> tuple[NDArray[Any], NDArray[Any]]:
    rows = numpy.repeat(list(ids_of_row), [len(ids) for ids in ids_of_row.values()])
    return rows, numpy.concatenate([numpy.asarray(ids, numpy.int64) for ids in ids_of_row.values()])


def _floats(values: ArrayLike) -> NDArray[numpy.float32]:
    return numpy.asarray(values, numpy.float32)
