"""The commands' logs, as text or as JSON. Either way a record is one line, whatever its message holds."""

import json
import logging
import re
from datetime import UTC, datetime
from typing import Any

from shardstep.cluster.cli.log_queue import QueuedStream

_STDERR = 2
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_LIBRARIES = {"uvicorn": logging.ERROR, "opentelemetry": logging.WARNING, "asyncio": logging.ERROR}


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return "shardstep: " + _CONTROL.sub(lambda found: ascii(found[0])[1:-1], record.message)


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        return json.dumps(fields | ({"exception": self.formatException(record.exc_info)} if record.exc_info else {}))


_handler: "logging.StreamHandler[Any]" = logging.StreamHandler()


def start_logs() -> None:
    choose_format("text")
    logging.captureWarnings(True)
    for name, level in (_LIBRARIES | {"py.warnings": logging.WARNING, "shardstep": logging.INFO}).items():
        logging.getLogger(name).addHandler(_handler)
        logging.getLogger(name).setLevel(level)
    logging.getLogger("shardstep.startup").setLevel(logging.WARNING)  # Only a server reports each phase of its start.


def start_server_logs(has_access_log: bool) -> None:
    def describe_loss(num_lines: int) -> str:
        message = f"{num_lines:,} lines of the log were dropped, because stderr was not being read."
        return _handler.format(logging.LogRecord(__name__, logging.WARNING, "", 0, message, None, None)) + "\n"

    logging.getLogger("shardstep.startup").setLevel(logging.NOTSET)
    logging.getLogger("shardstep.access").disabled = not has_access_log
    _handler.setStream(QueuedStream(_STDERR, describe_loss))


def choose_format(name: str) -> None:
    _handler.setFormatter(_Json() if name == "json" else _Text())


def choose_level(name: str) -> None:
    logging.getLogger("shardstep").setLevel(name.upper())
