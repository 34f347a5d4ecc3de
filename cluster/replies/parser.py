"""One choice's reply, split into reasoning, text and tool calls while it arrives."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from shardstep.cluster.api.results import ToolCall
from shardstep.cluster.replies.arguments import ArgumentReader
from shardstep.cluster.replies.formats import Calls
from shardstep.cluster.replies.plan import Place, ReplyPlan
from shardstep.cluster.replies.scanner import Malformed, Reader, Scanner
from shardstep.cluster.replies.syntax import BARRIER, SPACE, escape

_NEVER = "(?!)"


@dataclass(slots=True)
class Parsed:
    """What is new."""

    reasoning: str = ""
    text: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class _Trimmer:
    """Leaves out the newlines that only set a text apart from the markers around it. Indentation stays."""

    def __init__(self, drops_leading: bool, holds_trailing: bool, has_begun: bool = False) -> None:
        self.drops_leading, self._holds_trailing, self._has_begun = drops_leading, holds_trailing, has_begun
        self.held = ""
        """White space that is given out only if more words follow."""

    def add(self, text: str) -> str:
        text, self.held = self.held + text, ""
        if not self._has_begun:
            text = text.lstrip("\n") if self.drops_leading else text
            if not (text.strip() if self._holds_trailing else text):
                self.held = text
                return ""
            self._has_begun = True
        if self._holds_trailing:
            kept = text.rstrip("\n")
            text, self.held = kept, text[len(kept) :]
        return text


class ReplyParser:
    """It takes the text of one token at a time, with a mark for a token that is a marker."""

    def __init__(self, plan: ReplyPlan, choice: int, hidden_names: Mapping[int, str]) -> None:
        """`hidden_names` has the tokens that give no text."""
        self._plan, self._choice, syntax = plan, choice, plan.syntax
        self._unmark = {ord(BARRIER): ""} | {
            ord(mark): "" if token_id in hidden_names else syntax.whole_tokens[token_id]
            for token_id, mark in syntax.marks.items()
        }
        self.place: Place = plan.place
        self.num_reasoning_tokens = self.num_calls = 0
        self._num_undecided = 0  # Tokens that are reasoning unless they turn out to begin its close.
        self._is_inside_arguments = False
        self._new = Parsed()
        self._reasoned: list[str] = []
        resumes = plan.continues and plan.place == "reasoning"
        self._reasoning = _Trimmer(drops_leading=True, holds_trailing=True, has_begun=resumes)
        drops_leading = plan.follows_reasoning and not plan.keeps_newlines
        self._text = _Trimmer(drops_leading, holds_trailing=bool(plan.calls) and plan.has_free_text)
        self._scanner = Scanner()
        self._reader = self._read()

    @property
    def has_called(self) -> bool:
        """Whether the reply so far has calls, all of them whole."""
        return self.num_calls > 0 and not self._is_inside_arguments

    def add(self, text: str) -> Parsed:
        was_reasoning = self.place == "reasoning"
        self._scanner.text += text
        next(self._reader)
        self._num_undecided = self._num_undecided + 1 if was_reasoning and self.place == "reasoning" else 0
        if not self._scanner.text:
            self.num_reasoning_tokens += self._num_undecided
            self._num_undecided = 0
        new, self._new = self._new, Parsed()
        return new

    def finish(self, last_text: str, is_cut_short: bool) -> Parsed:
        """Gives out what was held back, unless it is part of a marker or of a call."""
        self._scanner.text += last_text
        next(self._reader)
        held, calls = self._scanner.text, self._plan.calls
        may_be_call = is_cut_short and self.place == "start" and calls and not calls.opening
        if held.translate(self._unmark) == held and not may_be_call:
            if self.place == "reasoning":
                self._add_reasoning(held)
                self.num_reasoning_tokens += self._num_undecided
                if calls and not is_cut_short:
                    self._answer_with_reasoning(calls)
            elif self.place != "call" and (held.strip() or not self.num_calls):
                self._add_text(held)
        if self.place != "call" and not self.num_calls:
            self._new.text += self._text.held
        return self._new

    def _read(self) -> Reader[None]:
        """It never ends. Only a reply that no grammar holds can be malformed, and then the rest is left out."""
        plan, may_reason = self._plan, self._plan.may_reason
        with suppress(Malformed):
            while True:
                if self.place == "start":
                    yield from self._read_start(may_reason)
                elif self.place == "reasoning":
                    yield from self._read_reasoning()
                elif self.place == "text":
                    yield from self._read_text()
                else:
                    assert plan.calls is not None
                    yield from self._read_calls(plan.calls)
                # A grammar allows reasoning only as the very first thing.
                may_reason = plan.may_reason and not plan.has_grammar
        yield from self._scanner.until(_NEVER, lambda text: None)

    def _read_start(self, may_reason: bool) -> Reader[None]:
        plan, regex = self._plan, self._plan.syntax.regex
        reasoning, frame, markers = plan.syntax.format.reasoning, plan.syntax.format.frame, []
        if reasoning and may_reason:
            markers.append(f"(?P<reasoning>{regex(reasoning.open)})")
            if not plan.has_grammar:  # A model that was told not to reason may still close its reasoning.
                markers.append(f"(?P<start>{regex(reasoning.close)})")
        if frame:
            markers += [f"(?P<text>{regex(each)})" for each in (*frame.opens, frame.preamble) if each]
        if plan.calls and not plan.calls.opening:
            markers.append(f"(?=(?P<call>{self._heads(plan.calls, plan.calls.heads)}))")
        elif plan.calls and not plan.has_free_text:
            markers.append(f"(?P<call>{regex(plan.calls.opening)})")
        found = yield from self._scanner.take(f"{SPACE}(?:{'|'.join(markers)})" if markers else _NEVER)
        places: tuple[Place, ...] = ("reasoning", "start", "call")
        self.place = next((each for each in places if found and found.groupdict().get(each) is not None), "text")
        self._text.drops_leading |= self.place == "start"

    def _read_reasoning(self) -> Reader[None]:
        reasoning = self._plan.syntax.format.reasoning
        assert reasoning is not None
        yield from self._scanner.until(self._plan.syntax.regex(reasoning.close), self._add_reasoning)
        self.place, self._text.drops_leading = "start", not self._plan.keeps_newlines

    def _read_text(self) -> Reader[None]:
        plan, frame = self._plan, self._plan.syntax.format.frame
        if plan.calls and plan.calls.opening and plan.has_free_text:
            openings = "|".join(f"({plan.syntax.regex(each.opening)})" for each in plan.calls.spellings)
            found = yield from self._scanner.until(openings, self._add_text)
            self.place = "call"
            yield from self._read_calls(plan.calls.spellings[found.lastindex - 1])
        else:
            yield from self._scanner.until(
                plan.syntax.regex(frame.close) if frame and frame.close else _NEVER, self._add_text
            )
            self.place = "start"

    def _read_calls(self, calls: Calls) -> Reader[None]:
        scanner, regex = self._scanner, self._plan.syntax.regex
        found = yield from scanner.expect(self._heads(calls, calls.heads))
        while name := found["name"]:
            call_id = self._plan.call_id(self._choice, self.num_calls, name)
            self._new.calls.append(ToolCall(index=self.num_calls, id=call_id, name=name))
            self.num_calls += 1
            self._is_inside_arguments = True
            yield from self._arguments(calls).read(self._plan.tools[name])
            self._is_inside_arguments = False
            yield from scanner.expect("|".join(map(regex, calls.tails)))
            if not calls.next_head:
                yield from scanner.expect(regex(calls.closing))
                break
            found = yield from scanner.expect(f"{self._heads(calls, (calls.next_head,))}|{regex(calls.closing)}")
        self.place, self._text.drops_leading = "text" if self._plan.has_free_text else "start", True

    def _heads(self, calls: Calls, heads: tuple[str, ...]) -> str:
        name = f"(?P<name>{'|'.join(map(escape, self._plan.tools))})"
        either = "|".join(self._plan.syntax.regex(head, name=name) for head in heads)
        return f"(?:{either})(?={self._arguments(calls).start})"

    def _arguments(self, calls: Calls) -> ArgumentReader:
        return ArgumentReader(self._plan.syntax, calls, self._scanner, self._unmark, self._add_arguments)

    def _answer_with_reasoning(self, calls: Calls) -> None:
        """After a tool's result, a model may write its answer as reasoning and stop. That is then its text too."""
        written = "".join(self._reasoned)
        if self._plan.has_free_text and not (
            calls.opening and re.search(self._plan.syntax.regex(calls.opening), written)
        ):
            self._add_text(written.strip("\n"))

    def _add_reasoning(self, text: str) -> None:
        self._reasoned.append(text)
        self._new.reasoning += self._reasoning.add(text.translate(self._unmark))

    def _add_text(self, text: str) -> None:
        self._new.text += self._text.add(text.translate(self._unmark))

    def _add_arguments(self, text: str) -> None:
        self._new.calls.append(ToolCall(index=self.num_calls - 1, arguments=text))
