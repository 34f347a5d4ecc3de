"""A row's line of the output, in our format or in OpenAI's."""

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from shardstep.cluster.api.results import Result
from shardstep.cluster.batch.rows import Row
from shardstep.cluster.openai.replies import Reply, to_json

if TYPE_CHECKING:
    from shardstep.cluster.pool import Pool


@dataclass(frozen=True)
class LineWriter:
    pool: "Pool"
    created: int
    prefers_openai: bool
    """For a row that could not be read."""

    def write(self, row: Row, results: list[Result], seed: int) -> bytes:
        """Ids and times come from the job, so that a resumed one writes what an undisturbed one would."""
        is_openai = self.prefers_openai if row.is_openai is None else row.is_openai
        return to_json(self._openai(row, results, f"{seed:014x}") if is_openai else _own(row, results[0])) + b"\n"

    def _openai(self, row: Row, results: list[Result], key: str) -> dict[str, Any]:
        line = {"id": f"batch_req_{key}", "custom_id": row.id, "response": None, "error": None}
        if error := next((result.error for result in results if result.error), None):
            message = f"Line {row.line} of {row.source}: {error.message}"
            return line | {"error": {"code": error.code, "message": message, "line": row.line}}
        assert row.call
        prompt_ids = [self.pool._tokenize(prompt) if row.call.echoes else [] for prompt in row.prompts]
        reply = Reply(row.call, self.pool._model_name, self.pool._tokenizer, key, self.created)
        body = reply.whole(results, list(zip(row.prompts, prompt_ids, strict=True)))
        return line | {"response": {"status_code": 200, "request_id": f"req_{key}", "body": body}}


def is_line_of(row: Row, fields: dict[str, Any]) -> bool:
    same_id = json.loads(to_json(row.id)) == fields.get("custom_id", fields.get("id"))
    return bool(same_id and ("custom_id" in fields or fields.get("line") == row.line))


def _own(row: Row, result: Result) -> dict[str, Any]:
    fields = {name: value for name, value in vars(result).items() if name not in ("request_id", "timings")}
    return {"id": row.id, "source": row.source, "line": row.line, "choices": [], **fields, "extra": row.extra}
