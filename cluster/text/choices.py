"""From one choice's tokens to what its reader sees: only text, or a chat's reasoning, text and tool calls."""

from collections.abc import Mapping

from shardstep.cluster.api.buffer import ChoiceLog
from shardstep.cluster.api.results import FinishReason
from shardstep.cluster.replies.parser import Parsed, ReplyParser
from shardstep.cluster.replies.plan import ReplyPlan
from shardstep.cluster.replies.syntax import BARRIER
from shardstep.cluster.text.detokenizer import AnyDetokenizer
from shardstep.cluster.text.stops import StopFinder

_NO_TOKEN = -1


class PlainChoice:
    """`add` and `flush` do the work, and `write` hands it over, so that a reader's lock is held only briefly."""

    def __init__(self, detokenizer: AnyDetokenizer, stop_finder: StopFinder) -> None:
        self._detokenizer, self._stop_finder = detokenizer, stop_finder
        self._text = ""
        self.last_token_at: float | None = None

    @property
    def num_reasoning_tokens(self) -> int:
        return 0

    def add(self, token_id: int, is_stop_token: bool, may_stop: bool) -> bool:
        """Returns whether a stop string has ended the choice."""
        text = "" if is_stop_token else self._detokenizer.add(token_id)
        self._text, has_stopped = self._stop_finder.add(token_id, text, may_stop)
        return has_stopped

    def flush(self, reason: FinishReason) -> None:
        self._text += self._stop_finder.flush() + self._detokenizer.flush()

    def write(self, log: ChoiceLog, reason: FinishReason | None) -> None:
        log.texts.append(self._text)
        self._text, log.stop_string, log.finish_reason = "", self._stop_finder.matched, reason


class ParsedChoice(PlainChoice):
    """Stop strings apply only to the text, so they cannot cut the reasoning or a call."""

    def __init__(
        self,
        detokenizer: AnyDetokenizer,
        stop_finder: StopFinder,
        plan: ReplyPlan,
        index: int,
        hidden: Mapping[int, str],
    ) -> None:
        """`hidden` has the tokens that give no text."""
        super().__init__(detokenizer, stop_finder)
        self._parser, self._marks = ReplyParser(plan, index, hidden), plan.syntax.marks
        self._barriers = hidden if plan.has_grammar else {}
        self._new: list[Parsed] = []
        self._has_called = False

    @property
    def num_reasoning_tokens(self) -> int:
        return self._parser.num_reasoning_tokens

    def add(self, token_id: int, is_stop_token: bool, may_stop: bool) -> bool:
        parser, text = self._parser, ""
        num_begun = parser.num_calls
        if not is_stop_token and (mark := self._marks.get(token_id)):
            text = self._detokenizer.flush() + mark
            self._detokenizer.add(token_id)
        elif not is_stop_token:
            text = self._detokenizer.add(token_id) + BARRIER * (token_id in self._barriers)
        was_text = parser.place in ("start", "text")
        self._new.append(new := parser.add(text))
        # A stop string may name a special token, but that counts only where text stands.
        stop_id = token_id if was_text and parser.place in ("start", "text") else _NO_TOKEN
        self._text, has_stopped = self._stop_finder.add(stop_id, new.text, may_stop)
        self._has_called = num_begun > 0 if has_stopped else parser.has_called
        if has_stopped:
            new.calls = [piece for piece in new.calls if piece.index < num_begun]
        elif parser.place == "call" or new.calls:
            self._text += self._stop_finder.flush()
        return has_stopped

    def flush(self, reason: FinishReason) -> None:
        self._new.append(new := self._parser.finish(self._detokenizer.flush(), is_cut_short=reason != "stop"))
        self._text += self._stop_finder.add(_NO_TOKEN, new.text)[0] + self._stop_finder.flush()

    def write(self, log: ChoiceLog, reason: FinishReason | None) -> None:
        for new in self._new:
            log.reasonings += [new.reasoning] if new.reasoning else []
            log.call_pieces += new.calls
        self._new.clear()
        super().write(log, "tool_calls" if reason == "stop" and self._has_called else reason)
