"""Users' logits processors. The pool's owner names them by import path; a request gives only their arguments."""

import json
import pkgutil
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from shardstep.engine.errors import EngineError


def import_processor(path: str) -> Callable[..., Any]:
    """The class or function at `package.module:name`, which makes a processor from a request's arguments."""
    if path.startswith("__main__"):
        raise EngineError(f"The ranks cannot import the logits processor {path} from a script. Move it to a module.")
    try:
        factory: Callable[..., Any] = pkgutil.resolve_name(path)
    except Exception as error:
        raise EngineError(f"Cannot import the logits processor {path}: {type(error).__name__}: {error}") from error
    if not callable(factory):
        raise EngineError(f"The logits processor {path} is not a class or a function.")
    return factory


@lru_cache(maxsize=1024)
def make_processor(path: str, arguments: str) -> Callable[[Any, Any], Any]:
    """Requests with equal arguments share one processor, so it must keep no state between calls."""
    processor: Callable[[Any, Any], Any] = import_processor(path)(**json.loads(arguments))
    return processor
