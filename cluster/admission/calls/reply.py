"""The grammar of a whole reply: free reasoning, then text or an answer that fits a schema, and tool calls."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from shardstep.cluster.admission.calls.lark import ANY, Lark, sequence
from shardstep.cluster.replies.formats import Calls
from shardstep.cluster.replies.plan import ReplyPlan
from shardstep.cluster.replies.syntax import SPACE, Piece, escape

_SPACE = f"/{SPACE}/"


@dataclass(frozen=True)
class Demands:
    answer: str
    """The rules of a `json_schema` or a `regex`, which begin with `start:`. Empty if there is neither."""
    answer_is_json: bool
    must_call: bool
    is_parallel: bool


class ReplyGrammar:
    """It allows only replies that `ReplyParser` splits at the same places."""

    def __init__(self, lark: Lark, plan: ReplyPlan, demands: Demands, arguments: Mapping[str, str]) -> None:
        """`arguments` has a rule for each tool that may be called."""
        self._lark, self._plan, self._demands, self._format = lark, plan, demands, plan.syntax.format
        self._arguments, self._ends = arguments, plan.syntax.end_token_ids

    def write(self) -> str:
        lark, plan, reasoning = self._lark, self._plan, self._format.reasoning
        if not reasoning or not (plan.may_reason or plan.place == "reasoning"):
            return lark.write(self._body(plan.follows_reasoning))
        tokens = lark.other_tokens | (plan.syntax.marks.keys() - self._ends)
        thought = f"{lark.until(reasoning.close, tokens)} {self._body(follows_reasoning=True)}"
        if plan.has_free_text:  # Nothing is demanded of the reply, so it may end anywhere.
            thought = lark.rule(thought, lark.text(tokens - {lark.pieces(reasoning.close)[0]}))
        if plan.place == "reasoning":
            return lark.write(thought)
        return lark.write(f"{self._marker(reasoning.open)} {thought} | {self._body(follows_reasoning=False)}")

    def _body(self, follows_reasoning: bool) -> str:
        lark, plan, demands, frame = self._lark, self._plan, self._demands, self._format.frame
        alternatives, is_in_text = [], plan.place == "text"
        if not demands.must_call:
            text = self._answer(follows_reasoning) if demands.answer else self._free_text()
            header = lark.rule(*map(self._marker, frame.opens)) if frame and not is_in_text else ""
            alternatives.append(f"{header} {text}")
        if frame and is_in_text:
            if not demands.must_call:
                return lark.rule(*alternatives)
            return lark.rule(f"{lark.pattern(frame.close)} {self._only_calls()}")
        if plan.calls and (frame or not plan.calls.opening or not plan.has_free_text):
            alternatives.append(self._only_calls())
        body = lark.rule(*alternatives)
        if frame and frame.preamble and plan.has_free_text:
            return lark.rule(f"({self._marker(frame.preamble)} {lark.until(frame.close, lark.other_tokens)})? {body}")
        return body

    def _answer(self, follows_reasoning: bool) -> str:
        self._lark.rules["answer"] = self._demands.answer.partition("start:")[2].strip()
        return r"/\n{1,4}/? answer" if follows_reasoning and not self._plan.keeps_newlines else "answer"

    def _free_text(self) -> str:
        """Text, with the calls that an opening can begin inside it."""
        lark, calls = self._lark, self._plan.calls
        tokens = lark.other_tokens | self._ends
        if not calls:
            return lark.text(tokens, self._characters_without_calls())
        if not calls.opening:
            return lark.text(tokens)
        group = lark.rule(
            *(f"{lark.until(each.opening, lark.other_tokens)} {self._group(each)}" for each in calls.spellings)
        )
        if self._demands.is_parallel:
            return lark.rule(f"({group})* {lark.text(tokens)}")
        return lark.rule(f"{group} {self._ending()}", lark.text(tokens))

    def _characters_without_calls(self) -> str:
        """With `tool_choice` none, a call must not begin, even if it takes no token of its own."""
        calls = self._format.calls
        if calls and calls.opening:
            before, starts = ANY, [each.opening for each in calls.spellings]
        else:
            before, starts = "", [f" {head}" for head in calls.heads] if calls else []
        firsts = [self._lark.pieces(each, name='[^"]+') for each in starts]
        banned = [
            f"~({before} /{pieces[0]}/ {ANY})" for pieces in firsts if len(pieces) == 1 and isinstance(pieces[0], str)
        ]
        return self._lark.lexeme(" & ".join(["/(?s:.+)/", *banned]))

    def _only_calls(self) -> str:
        calls = self._plan.calls
        assert calls is not None
        if not calls.opening:
            return f"{self._group(calls)} {self._ending()}"
        group = f"{self._marker(calls.opening)} {self._group(calls)}"
        return f"({group}){'+' if self._demands.is_parallel else ''} {self._ending()}"

    def _group(self, calls: Calls) -> str:
        """The calls after one opening."""
        lark = self._lark
        tail = lark.rule(*map(lark.pattern, calls.tails or [""]))
        further = ""
        if calls.next_head and self._demands.is_parallel:
            further = f"({self._call((calls.next_head,), is_at_start=False)} {tail})*"
        first = self._call(calls.heads, is_at_start=not calls.opening)
        return lark.rule(f"{first} {tail} {further} {lark.pattern(calls.closing)}")

    def _call(self, heads: tuple[str, ...], is_at_start: bool) -> str:
        write, alternatives = self._marker if is_at_start else self._lark.pattern, []
        for name, arguments in self._arguments.items():
            alternatives.append(f"({' | '.join(write(head, name=escape(name)) for head in heads)}) {arguments}")
        return self._lark.rule(*alternatives)

    def _marker(self, pattern: str, **slots: str) -> str:
        """A marker at the start of a message, where it competes with text."""
        first, *rest = self._lark.pieces(f" {pattern}", **slots)
        if first == SPACE:
            return f"{_SPACE} {sequence(rest)}"
        if self._demands.answer_is_json and pattern.lstrip().startswith("{"):
            return f"{sequence(_json_lexemes(str(first)))} {sequence(rest)}"
        return f"{self._lark.lazy(f'/{first}/')} {sequence(rest)}"

    def _ending(self) -> str:
        return f"{_SPACE} ({' | '.join(sequence([each]) for each in sorted(self._ends))})?" if self._ends else _SPACE


def _json_lexemes(regex: str) -> list[Piece]:
    """A head that is JSON, cut as llguidance cuts an answer, so that the lexer keeps both possible."""
    space, quote = re.escape(SPACE), re.escape(escape('"'))
    return list(re.findall(rf"(?:{space})*(?:{quote}.*?{quote}|\\x..)", regex))
