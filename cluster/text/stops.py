"""Stop strings in text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence

_MARKS = range(0xD800, 0xE000)  # Lone surrogates, which neither a stop string nor decoded text can hold.


class Stops:
    """One request's stop strings, arranged so that a token's cost hardly depends on their number and length.

    A special token gives no text. One that a stop string names is searched for as a mark: a character of its own.
    """

    def __init__(self, strings: Sequence[str], special_names: Mapping[int, str]) -> None:
        joined = chr(_MARKS[0]).join(strings)
        named = {token_id: name for token_id, name in special_names.items() if name in joined} if strings else {}
        mark_of_name = dict(zip(sorted(named.values(), key=len, reverse=True), map(chr, _MARKS), strict=False))
        self.marks = {token_id: mark_of_name.get(name, "") for token_id, name in named.items()}
        self.unmark = dict.fromkeys(map(ord, mark_of_name.values()))
        """A table for `str.translate`."""
        marked = list(strings)
        for name, mark in mark_of_name.items():
            marked = [string.replace(name, mark) for string in marked]
        self._as_given = dict(zip((*marked, *strings), (*strings, *strings), strict=True))
        self.strings = tuple(sorted(self._as_given))
        self._first_characters = {string[0] for string in self.strings}
        self._last_characters = {string[-1] for string in self.strings}

    def find(self, text: str, num_old: int) -> int | None:
        """Where the earliest one begins, of those that end after the first `num_old` characters."""
        ends = range(num_old + 1, len(text) + 1)
        if not any(text[end - 1] in self._last_characters and text.endswith(self.strings, 0, end) for end in ends):
            return None
        return min(at for stop in self.strings if (at := text.find(stop, max(num_old - len(stop) + 1, 0))) >= 0)

    def name_match(self, text: str, at: int, num_old: int) -> str:
        """The one that `find` found, as it was given. Of several that begin there, the shortest sorts first."""
        matches = (stop for stop in self.strings if at + len(stop) > num_old and text.startswith(stop, at))
        return self._as_given[next(matches)]

    def find_beginning(self, text: str) -> int:
        """Where the longest end of the text begins that could still become one."""
        for at, character in enumerate(text):
            if character in self._first_characters:
                place = bisect_left(self.strings, tail := text[at:])
                if place < len(self.strings) and self.strings[place].startswith(tail):
                    return at
        return len(text)


class StopFinder:
    """Holds back one choice's text for as long as it could be the start of a stop string."""

    def __init__(self, stops: Stops) -> None:
        self._stops = stops
        self._held = ""
        self.matched: str | None = None

    def add(self, token_id: int, text: str, may_stop: bool = True) -> tuple[str, bool]:
        """Takes a token and its text. Returns the text that is safe to give out, and whether a stop string follows."""
        stops = self._stops
        if not stops.strings:
            return text, False
        num_old, text = len(self._held), self._held + text + stops.marks.get(token_id, "")
        # Only a stop string that ends in the new text counts: one that came too early to stop is let through.
        found = stops.find(text, num_old) if may_stop else None
        self.matched = None if found is None else stops.name_match(text, found, num_old)
        cut = stops.find_beginning(text) if found is None else found
        self._held = text[cut:] if found is None else ""
        return text[:cut].translate(stops.unmark), found is not None

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held.translate(self._stops.unmark)
