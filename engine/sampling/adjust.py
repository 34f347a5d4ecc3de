"""What a request changes in its logits: bias, penalties, banned stop tokens, users' processors, grammar, and
the limit on reasoning.

They apply in that order, as in transformers. Every operation is on single elements, so none depends on the batch.
Only a user's processor or a grammar makes the host wait for the device.
"""

from collections.abc import Mapping, Sequence
from weakref import WeakKeyDictionary

import numpy
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from shardstep.engine.core.messages import RequestTag, Segment
from shardstep.engine.errors import EngineError
from shardstep.engine.sampling.grammars import Grammars, without
from shardstep.engine.sampling.host_budget import HostBudget
from shardstep.engine.sampling.masks import TokenMasks
from shardstep.engine.sampling.processors import make_processor
from shardstep.engine.sampling.reasoning import ReasoningLimits
from shardstep.engine.system import progress
from shardstep.engine.system.device import upload

_MAX_SPARSE_IDS = 256


def needs_own_scores(segment: Segment) -> bool:
    """Whether the row is sampled from an adjusted copy. A grammar alone masks the logits themselves, which is much
    quicker, unless they are needed for logprobs.
    """
    rule = segment.rule
    changes_values = rule.bias_ids or rule.processors or rule.has_penalties or _is_below_min_length(segment)
    return bool(changes_values or (rule.runs_on_host and rule.num_alternatives >= 0))


class LogitsAdjuster:
    def __init__(self, grammars: Grammars | None) -> None:
        self.budget = HostBudget()
        self._grammars, self._masks = grammars, TokenMasks()
        self._reasoning_limits = grammars and ReasoningLimits(grammars)
        self._biases, self._bans = _TokenBiases(), _TokenBiases()

    def adjust(
        self, logits: Tensor, scores: Tensor, segments: dict[int, Segment], last_ids: Tensor
    ) -> dict[int, str | None]:
        """Change the given rows, in `scores` if they need their own. Returns the rows that give no token, each with its
        error, or with None if the row is only postponed to a later step.

        `last_ids` has each row's last token, which the host may not know yet.
        """
        if changed := {row: segment for row, segment in segments.items() if needs_own_scores(segment)}:
            chosen = upload(numpy.array(list(changed)), logits.device)
            scores.index_copy_(0, chosen, logits.index_select(0, chosen))
            self._change_values(scores, changed, last_ids)
        errors: dict[int, str | None] = {}
        for row, segment in segments.items():
            if not segment.rule.runs_on_host:
                continue
            own = (scores if row in changed else logits)[row]
            is_too_far = segment.drafts and row - 1 in errors
            if (
                is_too_far
                or not self.budget.allows(segment.tag)
                or (self._grammars and not self._grammars.is_ready(segment))
            ):
                errors[row] = None
            elif error := self._run_on_host(own, segment):
                errors[row] = None if segment.drafts else error  # If it is real, a later step meets it again.
            if row in errors:
                own.fill_(-torch.inf)
        return errors

    def _change_values(self, scores: Tensor, segments: dict[int, Segment], last_ids: Tensor) -> None:
        biased = [(row, each.tag, each.rule.bias_ids, each.rule.bias_values) for row, each in segments.items()]
        self._biases.add(scores, biased)
        if penalised := {row: segment for row, segment in segments.items() if segment.rule.has_penalties}:
            _penalise(scores, penalised, last_ids)
        short = {row: each for row, each in segments.items() if _is_below_min_length(each) and not each.rule.grammar}
        self._bans.add(scores, [(row, each.tag, each.rule.stop_token_ids, -numpy.inf) for row, each in short.items()])

    def _run_on_host(self, row: Tensor, segment: Segment) -> str | None:
        """Apply a row's processors and grammar, and return the error if one fails.

        The request's time budget is not charged for waiting for the device, or for indexing the vocabulary at the
        pool's first grammar.
        """
        scores = row.cpu() if segment.rule.processors else None
        if self._grammars and (segment.rule.grammar or segment.rule.reasoning_limit >= 0):
            _ = self._grammars.tokenizer
        try:
            with self.budget.charging(segment.tag):
                if scores is not None:
                    row.copy_(_process(scores, segment))
                self._constrain(row, segment)
        except EngineError as error:
            return str(error)
        finally:
            progress.tick()
        return None

    def _constrain(self, row: Tensor, segment: Segment) -> None:
        bits = self._grammars.allowed(segment) if self._grammars and segment.rule.grammar else None
        if bits is not None and _is_below_min_length(segment):
            bits = without(bits, segment.rule.stop_token_ids)
        limits = self._reasoning_limits if segment.rule.reasoning_limit >= 0 else None
        forced = limits.forced_token(segment) if limits else None
        if forced is not None and (bits is None or bits[forced // 8] >> forced % 8 & 1):
            row.fill_(-torch.inf)[forced : forced + 1].zero_()
        elif bits is not None:
            if limits and (closing := limits.closing_token(segment)) is not None:
                _close_in_place_of_stopping(row, closing, segment.rule.stop_token_ids, bits)
            self._masks.apply(row, bits)


def _close_in_place_of_stopping(row: Tensor, closing: int, stop_ids: Sequence[int], bits: bytes) -> None:
    """A model that wants to stop inside its reasoning closes it. If it were only denied the stop, it would ramble."""
    stops, is_allowed = numpy.asarray(stop_ids, numpy.int64), numpy.frombuffer(bits, numpy.uint8)
    if len(banned := stops[is_allowed.take(stops >> 3, mode="clip") >> (stops & 7) & 1 == 0]):
        row[closing] = row[upload(numpy.append(banned, closing), row.device)].max()


class _TokenBiases:
    """Adds values to the logits of given token ids.

    A long list is made into a dense row once for each request, so that its length adds no time to later steps.
    """

    def __init__(self) -> None:
        self._dense_rows: WeakKeyDictionary[RequestTag, Tensor] = WeakKeyDictionary()

    def add(self, scores: Tensor, entries: Sequence[tuple[int, RequestTag, Sequence[int], ArrayLike]]) -> None:
        """An entry is a row, its request, distinct ids, and a value for each or one for all."""
        sparse_ids, sparse_values = {}, []
        for row, tag, ids, values in entries:
            if len(ids) > _MAX_SPARSE_IDS:
                if (whole := self._dense_rows.get(tag)) is None:
                    dense = numpy.zeros(scores.shape[1], numpy.float32)
                    dense[numpy.asarray(ids)] = values
                    whole = self._dense_rows[tag] = upload(dense, scores.device)
                scores[row].add_(whole)
            elif ids:
                sparse_ids[row] = ids
                sparse_values.append(numpy.broadcast_to(values, len(ids)))
        if sparse_ids:
            scores.view(-1)[_flat_indices(sparse_ids, scores)] += _floats(numpy.concatenate(sparse_values), scores)


def _penalise(scores: Tensor, segments: dict[int, Segment], last_ids: Tensor) -> None:
    """The repetition penalty counts the prompt and the output; the other two, only the output."""
    tallies = {row: segment.history.tally(segment.drafts) for row, segment in segments.items()}
    flat, width = scores.view(-1), scores.shape[1]
    indices = _flat_indices({row: ids for row, (ids, _) in tallies.items()}, scores)
    counts = _floats(numpy.concatenate([counts for _, counts in tallies.values()]), scores)

    def penalised(indices: Tensor, counts: Tensor, lengths: dict[int, int]) -> Tensor:
        """`lengths` says how many of `indices` belong to each row."""
        rules = [segments[row].rule for row in lengths]
        table = [(rule.repetition_penalty, rule.presence_penalty, rule.frequency_penalty) for rule in rules]
        with numpy.errstate(over="ignore"):
            factors = numpy.array(table, numpy.float32).T.repeat(list(lengths.values()), axis=1)
        repetition, presence, frequency = upload(factors, scores.device).unbind()
        values = flat.index_select(0, indices)
        values = values.clamp(max=0) * repetition + values.clamp(min=0) / repetition
        return values - presence * counts.sign() - frequency * counts

    changes = [(indices, penalised(indices, counts, {row: len(ids) for row, (ids, _) in tallies.items()}))]
    if ahead := [row for row, segment in segments.items() if segment.token_ids[-1] < 0]:
        # With overlap, these rows' tallies lack the last token. Its penalty is written second, so it replaces any that
        # the tally gave for the same id.
        own, rows = upload(numpy.array(ahead), scores.device), indices // width
        earlier = counts.new_zeros(len(last_ids)).index_add_(0, rows, counts * (indices % width == last_ids[rows]))
        lasts = own * width + last_ids[own]
        changes.append((lasts, penalised(lasts, earlier[own] + 1, dict.fromkeys(ahead, 1))))
    for change in changes:
        flat.scatter_(0, *change)


def _process(row: Tensor, segment: Segment) -> Tensor:
    """Run the user's processors on a CPU copy of the row, so that a fault in one cannot crash the GPU."""
    token_ids, scores = torch.from_numpy(numpy.array([segment.history.token_ids], numpy.int64)), row[None]
    for path, arguments in segment.rule.processors:
        try:
            scores.copy_(make_processor(path, arguments)(token_ids, scores).reshape(scores.shape))
        except (Exception, SystemExit) as error:  # A user's code may do anything, and must harm only its own request.
            cause = f"{type(error).__name__}: {error}"[:400].encode(errors="backslashreplace").decode()
            raise EngineError(f"The logits processor {path} failed: {cause}") from None
    return scores[0]


def _is_below_min_length(segment: Segment) -> bool:
    return segment.start + len(segment.token_ids) < segment.rule.min_length


def _flat_indices(ids_of_row: Mapping[int, Sequence[int]], scores: Tensor) -> Tensor:
    """Indices into the flattened scores."""
    parts = [numpy.asarray(ids, numpy.int64) + row * scores.shape[1] for row, ids in ids_of_row.items()]
    return upload(numpy.concatenate(parts), scores.device)


def _floats(values: ArrayLike, scores: Tensor) -> Tensor:
    with numpy.errstate(over="ignore"):
        return upload(numpy.asarray(values, numpy.float32), scores.device)
