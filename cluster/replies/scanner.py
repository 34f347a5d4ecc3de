"""Matching patterns in text that arrives in pieces.

A reader is a generator: it yields whenever it needs more text, and is resumed once `Scanner.text` has grown. It acts on
a pattern only when more text could not change the match, so it gives the same result however the text is cut.
"""

from collections.abc import Callable, Generator
from functools import lru_cache
from typing import Any, TypeVar

import regex

_Result = TypeVar("_Result")
Reader = Generator[None, None, _Result]
Sink = Callable[[str], object]
Match = Any  # The regex package has no types.


class Malformed(Exception):
    """The text does not follow its format."""


class Scanner:
    def __init__(self) -> None:
        self.text = ""
        """What has arrived and has not been read."""

    def take(self, pattern: str) -> Reader[Match | None]:
        """Read the pattern if it comes next. It must not end in anything optional."""
        match = _compile(pattern).match
        while (found := match(self.text, partial=True)) and found.partial:
            yield
        if found:
            self.text = self.text[found.end() :]
        return found

    def expect(self, pattern: str) -> Reader[Match]:
        if found := (yield from self.take(pattern)):
            return found
        raise Malformed

    def until(self, pattern: str, sink: Sink) -> Reader[Match]:
        """Read up to and including the pattern. The text before it goes to `sink` as soon as it is certain."""
        search = _compile(pattern).search
        while True:
            found = search(self.text, partial=True)
            cut = found.start() if found else len(self.text)
            if cut:
                sink(self.text[:cut])
            if found and not found.partial:
                self.text = self.text[found.end() :]
                return found
            self.text = self.text[cut:]
            yield


@lru_cache(maxsize=1024)
def _compile(pattern: str) -> Any:
    return regex.compile(pattern, regex.DOTALL, cache_pattern=False)
