"""The access log: one line for each HTTP or gRPC call. It holds no prompt, header or key."""

import logging
import re
import time
from collections import Counter
from uuid import uuid4

from shardstep.cluster.api.results import Summary

logger = logging.getLogger("shardstep.access")

REQUEST_ID_HEADER = "x-request-id"
_SANE_ID = re.compile(r"[A-Za-z0-9_.:/+@=;-]{1,128}")


class AccessRecord:
    """What is known of one call. No value may hold a space, so that a caller cannot forge a field."""

    def __init__(self, route: str, client: str, offered_id: str | None) -> None:
        self.request_id = offered_id if offered_id and _SANE_ID.fullmatch(offered_id) else uuid4().hex
        self.error: str | None = None
        """The code of the error that ended the call. Its message could quote the request."""
        self._route, self._client, self._began = route, client, time.monotonic()
        self._tokens: Counter[str] = Counter()

    def add_request(self, summary: Summary) -> None:
        """Counts the tokens of one of the call's requests."""
        usage = summary.usage
        self._tokens.update(
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=usage.cached_tokens,
            completion_tokens=usage.completion_tokens,
        )
        if summary.error:
            self.error = summary.error.code

    def write(self, status: int | str, is_routine: bool) -> None:
        """A routine call, such as a health check that succeeds, is logged only at the level debug."""
        level = logging.DEBUG if is_routine else logging.INFO
        if logger.isEnabledFor(level):
            seconds = round(time.monotonic() - self._began, 3)
            fields = {"status": status, "seconds": seconds, "client": self._client, "request_id": self.request_id}
            fields |= dict(self._tokens) | ({"error": self.error} if self.error else {})
            pairs = " ".join(f"{name}={value}" for name, value in fields.items())
            logger.log(level, "%s %s", self._route, pairs, extra={"fields": {"route": self._route, **fields}})
