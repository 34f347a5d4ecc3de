"""What a chat asks of its reply: where the prompt leaves off, what the parser looks for, and the grammar."""

import json
from array import array
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from hashlib import sha256
from typing import Any

from shardstep.cluster.admission.calls.lark import Lark
from shardstep.cluster.admission.calls.reply import Demands, ReplyGrammar
from shardstep.cluster.admission.calls.tools import ToolCompiler
from shardstep.cluster.admission.grammar_compiler import GrammarCompiler
from shardstep.cluster.admission.schemas.probes import can_begin_with
from shardstep.cluster.api.chat import Chat
from shardstep.cluster.api.errors import InvalidRequest
from shardstep.cluster.replies.formats import Calls, Reasoning
from shardstep.cluster.replies.plan import ReplyPlan
from shardstep.cluster.replies.syntax import Syntax
from shardstep.cluster.text.tokenizer import Tokenizer
from shardstep.engine.core.sampling import MAX_INT32, Sampling

_TOOL_KEYS = ("name", "parameters", "strict")
_MAX_CACHED_CHARACTERS = 512 << 10
_MARKER_TOKENS = 48  # A marker and the white space around it take no more.


@dataclass(frozen=True)
class PlannedReply:
    plan: ReplyPlan | None = None
    """None if the whole reply is text."""
    reasoning_limit: dict[str, Any] = field(default_factory=dict)
    """The fields of the ranks' `SamplingRule` that end the reasoning."""
    grammar: tuple[str, float] | None = None
    """As `GrammarCompiler.compile` gives it. It takes the place of the grammar of a `json_schema` or a `regex`."""
    end_token_ids: Collection[int] = ()


class ReplyPlanner:
    def __init__(self, syntax: Syntax, tokenizer: Tokenizer, compiler: GrammarCompiler) -> None:
        self._syntax, self._format, self._tokenizer, self._compiler = syntax, syntax.format, tokenizer, compiler
        self._compile_cached = lru_cache(maxsize=64)(self._compile)

    def check_tools(self, chat: Chat) -> None:
        if chat.tools and not self._format.calls:
            raise InvalidRequest(
                "This model's files do not show how it writes tool calls, so it cannot take tools. Start the pool with "
                "a response_template that describes them.",
                "tools",
            )

    def plan(self, chat: str | list[int] | Chat, sampling: Sampling, prompt_ids: Sequence[int]) -> PlannedReply:
        """`sampling` has its defaults filled in."""
        if not isinstance(chat, Chat):
            if sampling.max_reasoning_tokens is not None:
                message = "max_reasoning_tokens needs a chat, since the output of any other prompt is all text."
                raise InvalidRequest(message, "max_reasoning_tokens")
            return PlannedReply()
        if not (chat.tools or self._format.reasoning or self._format.frame):
            return PlannedReply()
        answer = self._compiler.answer_rules(sampling)
        # A model that writes messages would answer the end of its reasoning with another message of reasoning.
        must_answer = self._format.frame and sampling.max_reasoning_tokens is not None
        plan = self._locate(chat, prompt_ids, has_grammar=bool(chat.tools or answer or must_answer))
        if not (chat.tools or plan.may_reason or plan.place == "reasoning" or self._format.frame):
            return PlannedReply()
        fields = self._reasoning_limit(plan, sampling.max_reasoning_tokens)
        if not plan.has_grammar:
            return PlannedReply(plan, fields)
        keeps_newlines = bool(sampling.regex) and can_begin_with(answer, "\n")
        plan = replace(plan, has_free_text=not (answer or chat.must_call()), keeps_newlines=keeps_newlines)
        is_named = not isinstance(chat.tool_choice, str) and "function" in chat.tool_choice
        demands = Demands(
            answer, bool(sampling.json_schema), chat.must_call(), chat.parallel_tool_calls and not is_named
        )
        functions = json.dumps([{key: each.get(key) for key in _TOOL_KEYS} for each in chat.callable_functions()])
        compile_ = self._compile_cached if len(functions) <= _MAX_CACHED_CHARACTERS else self._compile
        try:
            plan, grammar = compile_(plan, demands, functions)
        except ValueError as error:
            culprit = "tools" if chat.tools else "regex" if sampling.regex else "json_schema"
            raise InvalidRequest(f"The {culprit} cannot be used: {error}", culprit) from None
        seed = sampling.seed if sampling.temperature != 0 else None  # A greedy reply does not depend on its seed.
        plan = replace(
            plan,
            id_seed=sha256(f"{seed} ".encode() + array("i", prompt_ids).tobytes()).digest(),
            num_earlier_calls=sum(len(message.get("tool_calls", ())) for message in chat.messages),
        )
        return PlannedReply(plan, fields, grammar, self._syntax.end_token_ids)

    def _locate(self, chat: Chat, prompt_ids: Sequence[int], has_grammar: bool) -> ReplyPlan:
        """Only the end of the prompt counts, since any message may mention the markers."""
        reasoning, said = self._format.reasoning, _last_words(chat) if chat.continue_last else ""
        plan = ReplyPlan(self._syntax, continues=bool(said), has_grammar=has_grammar)
        after_text = replace(plan, place="text") if self._format.frame and chat.continue_last else plan
        if not reasoning:
            return after_text
        last_ids = prompt_ids[-len(said.encode()) - _MARKER_TOKENS :]
        ending = b"".join(map(self._tokenizer.token_bytes, last_ids)).decode(errors="replace").rstrip()
        turn = ending.removesuffix(said).rstrip()
        opened, closed = said.rfind(reasoning.open), said.rfind(reasoning.close)
        if opened > closed or (closed < 0 and turn.endswith(reasoning.open)):
            return replace(plan, place="reasoning", continues=bool(said) and not said.endswith(reasoning.open))
        if said or self._format.frame:
            after_text = replace(after_text, follows_reasoning=bool(said) and said.endswith(reasoning.close))
            return replace(after_text, may_reason=not chat.continue_last)
        is_closed = turn.endswith(reasoning.close)
        return replace(plan, follows_reasoning=is_closed, may_reason=not (is_closed and has_grammar))

    def _reasoning_limit(self, plan: ReplyPlan, limit: int | None) -> dict[str, Any]:
        """Under a grammar the ranks follow the reasoning even without a limit, to close it when the model stops."""
        reasoning, may_reason = self._format.reasoning, plan.may_reason or plan.place == "reasoning"
        if not (reasoning and may_reason) or (limit is None and not plan.has_grammar):
            return {}
        try:
            close_ids = self._token_ids(reasoning)
        except ValueError as error:
            if limit is None:
                return {}
            raise InvalidRequest(f"max_reasoning_tokens cannot be used: {error}", "max_reasoning_tokens") from None
        return {
            "reasoning_limit": MAX_INT32 if limit is None else limit,
            "reasoning_open": "" if plan.place == "reasoning" else self._rank_regex(f" {reasoning.open}"),
            "reasoning_close": self._rank_regex(reasoning.close),
            "reasoning_close_ids": array("i", close_ids),
        }

    def _token_ids(self, reasoning: Reasoning) -> list[int]:
        tokenizer, parts = self._compiler.load_tokenizer(), self._syntax.spell(reasoning.close)
        return [each for part in parts for each in ([part] if isinstance(part, int) else tokenizer.tokenize_str(part))]

    def _rank_regex(self, pattern: str) -> str:
        return "".join(rf"\xff{each}\xff" if isinstance(each, int) else each for each in self._syntax.pieces(pattern))

    def _compile(self, plan: ReplyPlan, demands: Demands, functions: str) -> tuple[ReplyPlan, tuple[str, float]]:
        """`functions` is JSON. Returns the plan with its tools, and the grammar."""
        self._compiler.load_tokenizer()
        lark = Lark(self._syntax, self._compiler.eos_token_ids, self._tokenizer.special_names.keys())
        calls = self._format.calls
        tools = self._tools.compile(json.loads(functions)) if calls else {}
        if calls and tools:
            if demands.answer_is_json and not demands.must_call:
                calls = _keep_apart(calls, list(tools), demands.answer)
            plan = replace(plan, calls=calls, tools={name: tool.parameters for name, tool in tools.items()})
        for tool in tools.values():
            lark.rules.update(tool.rules)
        rules = ReplyGrammar(lark, plan, demands, {name: tool.start for name, tool in tools.items()}).write()
        return plan, self._compiler.compile(rules, has_tools=bool(tools))

    @cached_property
    def _tools(self) -> ToolCompiler:
        assert self._format.calls is not None
        eos_token_ids, hidden_ids = self._compiler.eos_token_ids, self._tokenizer.special_names.keys()
        return ToolCompiler(self._syntax, self._format.calls, eos_token_ids, hidden_ids, self._compiler.check)


def _last_words(chat: Chat) -> str:
    message = chat.messages[-1]
    content = message["content"] if isinstance(message["content"], str) else message["content"][-1]["text"]
    return str(content.strip() or message.get("reasoning_content", "").strip())


def _keep_apart(calls: Calls, names: list[str], answer: str) -> Calls:
    """Leaves out the heads with which an answer could begin, since the parser would take that answer for a call."""
    if calls.opening:
        return calls
    compact = {head: "".join(head.split()) for head in calls.heads}
    heads = tuple(
        head
        for head, text in compact.items()
        if not (text.startswith("{") and can_begin_with(answer, *(text.replace("{name}", name) for name in names)))
    )
    if not heads:
        raise ValueError("an answer that fits the json_schema could not be told from a call.")
    return replace(calls, heads=heads)
