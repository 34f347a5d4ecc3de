"""What a request changes in its logits: bias, penalties, banned stop tokens, users' processors, grammar.

They apply in that order, as in transformers. Every operation is on single elements, so none depends on the batch.
Only a user's processor or a grammar makes the host wait for the device.
"""

from collections.abc import Mapping, Sequence

import numpy
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from shardstep.engine import progress
from shardstep.engine.core.messages import Segment
from shardstep.engine.device import upload
from shardstep.engine.errors import EngineError
from shardstep.engine.grammars import Grammars
from shardstep.engine.processors import make_processor


def needs_adjusting(segment: Segment) -> bool:
    rule = segment.rule
    return bool(rule.logit_bias or rule.runs_on_host or rule.has_penalties or _is_too_short(segment))


def adjust(scores: Tensor, segments: dict[int, Segment], last_ids: Tensor, grammars: Grammars | None) -> dict[int, str]:
    """Change the given rows in place, all in one go. Returns an error for each row whose processor or grammar failed.

    `last_ids` has each row's last token, which the host may not know yet.
    """
    if biased := {row: segment.rule.logit_bias for row, segment in segments.items() if segment.rule.logit_bias}:
        places = _places({row: [token_id for token_id, _ in pairs] for row, pairs in biased.items()}, scores)
        scores.view(-1)[places] += _floats([bias for pairs in biased.values() for _, bias in pairs], scores)
    if penalised := {row: segment for row, segment in segments.items() if segment.rule.has_penalties}:
        _penalise(scores, penalised, last_ids)
    if short := {row: segment.rule.stop_token_ids for row, segment in segments.items() if _is_too_short(segment)}:
        scores.view(-1).index_fill_(0, _places(short, scores), -torch.inf)
    errors = {row: _process(scores[row], segment) for row, segment in segments.items() if segment.rule.processors}
    for row, segment in segments.items():
        if segment.rule.grammar and grammars and not errors.get(row):
            try:
                scores[row].masked_fill_(upload(grammars.banned(segment), scores.device), -torch.inf)
            except EngineError as error:
                errors[row], scores[row] = str(error), -torch.inf
            progress.tick()
    return {row: error for row, error in errors.items() if error}


def _penalise(scores: Tensor, segments: dict[int, Segment], last_ids: Tensor) -> None:
    """The repetition penalty counts the prompt and the output; the other two, only the output."""
    tallies = {row: segment.history.tally() for row, segment in segments.items()}
    flat, width = scores.view(-1), scores.shape[1]
    places = _places({row: ids for row, (ids, _) in tallies.items()}, scores)
    counts = _floats(numpy.concatenate([counts for _, counts in tallies.values()]), scores)

    def penalised(places: Tensor, counts: Tensor, lengths: dict[int, int]) -> Tensor:
        """`lengths` says how many of the places belong to each row."""
        rules = [segments[row].rule for row in lengths]
        table = [(rule.repetition_penalty, rule.presence_penalty, rule.frequency_penalty) for rule in rules]
        with numpy.errstate(over="ignore"):
            factors = numpy.array(table, numpy.float32).T.repeat(list(lengths.values()), axis=1)
        repetition, presence, frequency = upload(factors, scores.device).unbind()
        values = flat.index_select(0, places)
        values = values.clamp(max=0) * repetition + values.clamp(min=0) / repetition
        return values - presence * counts.sign() - frequency * counts

    changes = [(places, penalised(places, counts, {row: len(ids) for row, (ids, _) in tallies.items()}))]
    if ahead := [row for row, segment in segments.items() if segment.token_ids[-1] < 0]:
        # Their tallies lack the last token. Its entry is written second, over any that the tally has for the same id.
        own, rows = upload(numpy.array(ahead), scores.device), places // width
        earlier = counts.new_zeros(len(last_ids)).index_add_(0, rows, counts * (places % width == last_ids[rows]))
        lasts = own * width + last_ids[own]
        changes.append((lasts, penalised(lasts, earlier[own] + 1, dict.fromkeys(ahead, 1))))
    for change in changes:
        flat.scatter_(0, *change)


def _process(row: Tensor, segment: Segment) -> str | None:
    """On the host, where a processor's fault cannot take the device down with it."""
    token_ids, scores = torch.tensor([segment.history.token_ids.tolist()], device="cpu"), row.cpu()[None]
    for path, arguments in segment.rule.processors:
        try:
            scores.copy_(make_processor(path, arguments)(token_ids, scores).reshape(scores.shape))
        except (Exception, SystemExit) as error:  # A user's code may do anything, and must harm only its own request.
            row.fill_(torch.nan)
            cause = f"{type(error).__name__}: {error}"[:400]
            return f"The logits processor {path} failed: {cause}".encode(errors="backslashreplace").decode()
    row.copy_(scores[0])
    progress.tick()
    return None


def _is_too_short(segment: Segment) -> bool:
    return segment.start + len(segment.token_ids) < segment.rule.min_length


def _places(ids_of_row: Mapping[int, Sequence[int]], scores: Tensor) -> Tensor:
    """Indices into the flattened scores."""
    parts = [numpy.asarray(ids, numpy.int64) + row * scores.shape[1] for row, ids in ids_of_row.items()]
    return upload(numpy.concatenate(parts), scores.device)


def _floats(values: ArrayLike, scores: Tensor) -> Tensor:
    with numpy.errstate(over="ignore"):
        return upload(numpy.asarray(values, numpy.float32), scores.device)
