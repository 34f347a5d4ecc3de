"""Stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopFinder:
    """Holds back text for as long as it could be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._first_characters = {stop[0] for stop in stops}
        self._held = ""

    def add(self, text: str, may_stop: bool = True) -> tuple[str, bool]:
        """The text that is safe to give out, and whether a stop string follows it."""
        if not self._stops:
            return text, False
        num_old, text = len(self._held), self._held + text
        # Only a stop string that ends in the new text counts: one that came too early to stop is let through.
        found = [at for stop in self._stops if (at := text.find(stop, max(num_old - len(stop) + 1, 0))) >= 0]
        if found and may_stop:
            self._held = ""
            return text[: min(found)], True
        cut = next((at for at in range(len(text)) if self._could_begin(text, at)), len(text))
        self._held = text[cut:]
        return text[:cut], False

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _could_begin(self, text: str, at: int) -> bool:
        return text[at] in self._first_characters and any(stop.startswith(text[at:]) for stop in self._stops)
