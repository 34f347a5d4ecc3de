"""From one tool's schema to the rules for its arguments."""

import json
import re
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from shardstep.cluster.admission.calls.lark import Lark
from shardstep.cluster.admission.calls.loosening import loosen, open_empty_objects
from shardstep.cluster.admission.calls.tags import TagRules
from shardstep.cluster.admission.calls.values import ValueRules
from shardstep.cluster.admission.schemas.budget import Budget
from shardstep.cluster.admission.schemas.narrowing import narrow
from shardstep.cluster.replies.arguments import Parameters
from shardstep.cluster.replies.formats import Calls, TaggedArguments
from shardstep.cluster.replies.syntax import SPACE, Syntax

_MAX_STEPS_OF_TRY, _MAX_STEPS_OF_LOOSENING = 30_000, 100_000
_STEPS_OF_CHECK, _CHARACTERS_IN_STEP = 400, 20  # What a try takes besides narrowing.
_MAX_SECONDS = 10.0  # Of CPU, for one tool and for all of a request's.
_MAX_TOOL_BYTES = 256 << 10
_MAX_REQUEST_BYTES = 1 << 20
_MAX_CACHED_SCHEMA = 64 << 10
_ANY_OBJECT = "{}"
_NO_PARAMETERS: dict[str, Any] = {"properties": {}}


@dataclass(frozen=True)
class ToolRules:
    start: str
    rules: Mapping[str, str]
    parameters: Parameters
    size: int


class ToolCompiler:
    """Agents send the same tools with every request, so each schema is worked out once."""

    def __init__(
        self,
        syntax: Syntax,
        calls: Calls,
        eos_token_ids: Collection[int],
        hidden_ids: Collection[int],
        check: Callable[[str], object],
    ) -> None:
        """`hidden_ids` are tokens that give no text. `check` raises `ValueError` for a grammar that cannot be used."""
        self._syntax, self._calls, self._eos_token_ids, self._check = syntax, calls, eos_token_ids, check
        notation = calls.arguments
        closes = syntax.spell(notation.close if isinstance(notation, TaggedArguments) else notation.quote)
        self._words = {
            token_id
            for token_id, name in syntax.whole_tokens.items()
            if not (token_id in hidden_ids or token_id in eos_token_ids or token_id in closes)
            if not re.search(r'["\\\x00-\x1f]', name)
        }
        self._cached = lru_cache(maxsize=2048)(self._compile)

    def compile(self, functions: list[Mapping[str, Any]]) -> dict[str, ToolRules]:
        """Raises `ValueError` for a strict tool that cannot be enforced, and for tools that take too long."""
        budget, tools = Budget(deadline=time.thread_time() + _MAX_SECONDS), {}
        for function in functions:
            text = json.dumps(_NO_PARAMETERS if function.get("parameters") is None else function["parameters"])
            compile_ = self._cached if len(text) <= _MAX_CACHED_SCHEMA else self._compile
            try:
                budget.spend()
                tools[function["name"]] = compile_(text, bool(function.get("strict")))
            except ValueError as error:
                raise ValueError(f"{function['name']} is strict, and its schema cannot be enforced: {error}") from None
            except TimeoutError:
                raise ValueError(f"their schemas take over {_MAX_SECONDS:g} s to compile.") from None
        loose = [function["name"] for function in functions if not function.get("strict")]
        loose.sort(key=lambda name: tools[name].size)
        while (size := _size({k: v for tool in tools.values() for k, v in tool.rules.items()})) > _MAX_REQUEST_BYTES:
            if not loose:
                raise ValueError(
                    f"the strict ones have {size:,} bytes of grammar; the limit is {_MAX_REQUEST_BYTES:,}."
                )
            for name in loose[-(count := len(loose) // 8 + 1) :]:
                tools[name] = self._cached(_ANY_OBJECT, False)
            del loose[-count:]
        return tools

    def _compile(self, text: str, is_strict: bool) -> ToolRules:
        """How far a schema is loosened depends only on counted work, so that a tool's grammar is always the same."""
        schema, deadline = json.loads(text), time.thread_time() + _MAX_SECONDS
        open_empty_objects(schema)
        try:
            return self._write(schema, Budget(_MAX_STEPS_OF_TRY, deadline))
        except ValueError:
            if is_strict:
                raise
        best, steps_left = self._write({}, Budget()), _MAX_STEPS_OF_LOOSENING

        def can_enforce(looser: dict[str, Any]) -> bool:
            nonlocal best, steps_left
            budget = Budget(_MAX_STEPS_OF_TRY, deadline)
            try:
                best = self._write(looser, budget)
            except ValueError:
                return False
            finally:
                steps_left -= budget.num_steps + _STEPS_OF_CHECK + len(text) // _CHARACTERS_IN_STEP
            return True

        loosen(schema, can_enforce, lambda: steps_left > 0)
        return best

    def _write(self, schema: dict[str, Any], budget: Budget) -> ToolRules:
        if "object" not in str(schema.get("type", "object")):
            raise ValueError("its type must be object.")
        narrowed = narrow(schema | {"type": "object"}, budget)
        lark, notation, parameters = Lark(self._syntax, self._eos_token_ids), self._calls.arguments, Parameters()
        try:
            if isinstance(notation, TaggedArguments):
                tags = TagRules(lark, narrowed, notation, self._words)
                start, parameters = tags.arguments(), tags.parameters
            else:
                start = lark.rule(
                    f"/{SPACE}/ {ValueRules(lark, narrowed, notation.quote, self._words).value(narrowed)}"
                )
        except RecursionError:
            raise ValueError("it has too long a chain of references.") from None
        if (size := _size(lark.rules)) > _MAX_TOOL_BYTES:
            raise ValueError(f"written out in full, it has {size:,} bytes; the limit is {_MAX_TOOL_BYTES:,}.")
        self._check(lark.write(start))
        return ToolRules(start, lark.rules, parameters, size)


def _size(rules: Mapping[str, str]) -> int:
    return sum(len(name) + len(body) for name, body in rules.items())
