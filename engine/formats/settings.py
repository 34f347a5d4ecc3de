"""Reading a quantisation config, with errors that name the setting."""

import json
import re
from collections.abc import Collection
from typing import Any, TypeVar

import msgspec

from shardstep.engine.errors import EngineError

T = TypeVar("T")

_MAX_SHOWN = 80


class Settings:
    """One JSON object of a config. A setting that is null counts as absent."""

    def __init__(self, path: str, values: object) -> None:
        if not isinstance(values, dict):
            raise EngineError(f"its {path} is {_show(values)}, and must be an object.")
        self._path = path
        self.values: dict[str, Any] = {name: value for name, value in values.items() if value is not None}

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def get(self, name: str, kind: type[T], default: T) -> T:
        try:
            return msgspec.convert(self.values[name], kind) if name in self else default
        except msgspec.ValidationError as error:
            raise self.refusal(name, f"{error}.") from None

    def choose(self, name: str, supported: Collection[T], default: T | None = None) -> T:
        """The case of a text does not matter."""
        value = self.values.get(name, default)
        for choice in supported:
            if str(choice).lower() == str(value).lower():
                return choice
        raise self.refusal(name, f"These are supported: {', '.join(map(str, supported))}.")

    def group_size(self, default: int = -1) -> int | None:
        """None stands for one group of all the inputs."""
        size = self.get("group_size", int, default)
        if size < 1 and size != -1:
            raise self.refusal("group_size", "It must be positive, or -1.")
        return None if size == -1 else size

    def block(self, name: str) -> tuple[int, int]:
        """A block's output columns and inputs."""
        sizes = self.get(name, list[int], [])
        if len(sizes) != 2 or min(sizes) < 1:
            raise self.refusal(name, "It must be two positive numbers.")
        return sizes[0], sizes[1]

    def names(self, *settings: str) -> list[str]:
        return [each for name in settings for each in self.get(name, list[str], [])]

    def pattern(self, name: str, pattern: str) -> str:
        """Checks a regular expression that comes from the setting `name`."""
        try:
            return re.compile(pattern).pattern
        except re.error as error:
            raise self.refusal(name, f"{_show(pattern)} is no regular expression: {error}.") from None

    def section(self, name: str) -> "Settings":
        return Settings(f"{self._path}.{name}", self.values.get(name, {}))

    def sections(self, name: str) -> dict[str, "Settings"]:
        outer = self.section(name)
        return {key: outer.section(key) for key in outer.values}

    def over(self, defaults: "Settings") -> "Settings":
        return Settings(self._path, defaults.values | self.values)

    def forbid(self, *names: str) -> None:
        for name in names:
            if self.values.get(name):
                raise self.refusal(name, "Only checkpoints without it are supported.")

    def refusal(self, name: str, reason: str) -> EngineError:
        found = _show(self.values[name]) if name in self else "missing"
        return EngineError(f"its {self._path}.{name} is {found}. {reason}")


def match_parts(names: Collection[str]) -> tuple[str, ...]:
    """A pattern for the modules that have one of `names` between dots in their own. A `*` stands for any text."""
    choices = "|".join(re.escape(name).replace(r"\*", ".*") for name in names)
    return (rf"(.*\.)?({choices})(\.|$)",) if names else ()


def _show(value: object) -> str:
    text = json.dumps(value, default=str)
    return text if len(text) <= _MAX_SHOWN else f"{text[:_MAX_SHOWN]}..."
