"""The limits on the size of a request."""

from typing import Any

from shardstep.cluster.api.errors import InvalidRequest

MAX_PROMPT_BYTES = 8 << 20
"""Text counts in UTF-8. A token id counts as four bytes, and a message, content part or call as 64 beside its text."""
MAX_REQUEST_BYTES = 16 << 20
"""The size of a gRPC message or an HTTP body."""
MAX_NESTING = 64
MAX_TOOLS = 1024


def check_prompt_size(text_bytes: int = 0, num_ids: int = 0, num_messages: int = 0) -> None:
    if (size := text_bytes + 4 * num_ids + 64 * num_messages) > MAX_PROMPT_BYTES:
        raise InvalidRequest(f"The prompt has {size:,} bytes; the limit is {MAX_PROMPT_BYTES:,}.", "prompt")


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        children = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        level = [item for item in children if isinstance(item, dict | list)]
    return bool(level)
