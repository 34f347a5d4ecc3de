"""A row's line of the output, in our format or in OpenAI's."""

import json
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Annotated, Any

from pydantic import StringConstraints, TypeAdapter

from shardstep.cluster.api.results import Choice, Error, Result, Usage
from shardstep.cluster.batch.rows import Row
from shardstep.cluster.driver import Driver
from shardstep.cluster.openai.encoding import to_json
from shardstep.cluster.openai.replies import Reply
from shardstep.cluster.openai.reply_format import ReplyHead
from shardstep.engine.core.sampling import Sampling

_LATER_FIELDS = ("reasoning", "tool_calls", "reasoning_tokens")


@dataclass(frozen=True)
class LineWriter:
    driver: Driver
    created: int
    prefers_openai: bool
    """Whether a row that could not be read gets a line in OpenAI's format."""
    knows_tools: bool
    """If not, the job's first lines lack the fields for reasoning and calls, and the rest leave out empty ones."""

    def write(self, row: Row, results: list[Result], seed: int) -> bytes:
        """Ids and times come from the job, so that a resumed one writes what an undisturbed one would."""
        results = [_failing_if_cut(result, row.sampling) for result in results]
        is_openai = self.prefers_openai if row.is_openai is None else row.is_openai
        line = self._openai(row, results, f"{seed:014x}") if is_openai else _own(row, results[0])
        if not is_openai and not self.knows_tools:
            line |= {"choices": list(map(_as_at_first, line["choices"])), "usage": _as_at_first(line["usage"])}
        return to_json(line) + b"\n"

    def _openai(self, row: Row, results: list[Result], key: str) -> dict[str, Any]:
        line = {"id": f"batch_req_{key}", "custom_id": row.id, "response": None, "error": None}
        if error := next((result.error for result in results if result.error), None):
            fault: dict[str, Any] = {"code": error.code, "message": f"{row.where}: {error.message}", "line": row.line}
            if reasons := [choice.finish_reason for result in results for choice in result.choices]:
                fault["finish_reasons"] = reasons
            return line | {"error": fault}
        assert row.call
        prompt_ids = [self.driver.tokenize(prompt) if row.call.needs_prompt_ids else [] for prompt in row.prompts]
        model = row.sampling.adapter or self.driver.served_names[0]
        reply = Reply(row.call, ReplyHead(model, self.driver.tokenizer, key, self.created))
        body = reply.whole(results, list(zip(row.prompts, prompt_ids, strict=True)))
        return line | {"response": {"status_code": 200, "request_id": f"req_{key}", "body": body}}


def is_line_of(row: Row, fields: dict[str, Any]) -> bool:
    """Whether a stored output line belongs to this row. A row that could not be read has no id to compare."""
    ids = json.loads(to_json(row.id)), fields.get("custom_id", fields.get("id"))
    return (ids[0] == ids[1] or None in ids) and ("custom_id" in fields or fields.get("line") == row.line)


def _failing_if_cut(result: Result, sampling: Sampling) -> Result:
    """Output that was cut before it fitted its schema or regex is an error, since nobody reads each row of a job."""
    cut = next((choice for choice in result.choices if _is_cut(choice, sampling)), None)
    if result.error or cut is None:
        return result
    cause = (
        f"at its limit of {len(cut.token_ids):,} tokens. Raise max_tokens, or max_context if the context is full"
        if cut.finish_reason == "length"
        else "at a stop string or a stop token. Leave that out"
    )
    what = "regex" if sampling.regex else "JSON schema"
    return replace(result, error=Error("incomplete", f"The output was cut before it fitted the {what}, {cause}."))


def _is_cut(choice: Choice, sampling: Sampling) -> bool:
    if choice.finish_reason == "tool_calls":
        return False
    if sampling.json_schema is None:
        if sampling.regex is None or not (choice.finish_reason == "length" or sampling.stop):
            return False
        matcher = _compile(sampling.regex)
        return not matcher.validator.isinstance_python(choice.text) if matcher else choice.finish_reason == "length"
    try:
        json.loads(choice.text, parse_int=str)  # Python refuses very long integers.
    except (ValueError, RecursionError):
        return True
    return choice.finish_reason == "length" and choice.text[-1].isdigit()  # The start of a number is a number too.


@lru_cache(maxsize=16)
def _compile(regex: str) -> TypeAdapter[str] | None:
    """pydantic has the grammars' dialect and, unlike `re`, takes linear time. None if the regex is too large for it."""
    try:
        return TypeAdapter(Annotated[str, StringConstraints(pattern=f"^(?:{regex})$")])
    except Exception:
        return None


def _own(row: Row, result: Result) -> dict[str, Any]:
    fields = {
        name: value for name, value in vars(result).items() if name not in ("request_id", "timings", "weights_version")
    }
    return {"id": row.id, "source": row.source, "line": row.line, "choices": [], **fields, "extra": row.extra}


def _as_at_first(value: Choice | Usage) -> dict[str, Any]:
    fields = {name: item for name, item in vars(value).items() if name not in ("drafted_tokens", "accepted_tokens")}
    return {name: item for name, item in fields.items() if item or name not in _LATER_FIELDS}
