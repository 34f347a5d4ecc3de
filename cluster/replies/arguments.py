"""Reading a call's arguments in the model's notation, and giving them out as JSON while they arrive."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from shardstep.cluster.replies.formats import Calls, TaggedArguments
from shardstep.cluster.replies.scanner import Reader, Scanner
from shardstep.cluster.replies.syntax import Syntax, escape

BARE_KEY = r"[A-Za-z0-9_$@.+\-]+"
"""A key that needs no quotes where keys are bare. The regex also matches numbers and words such as `true`."""
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # Templates print them with Jinja.


@dataclass(frozen=True)
class Parameter:
    """How to tell the type of a value between tags, where strings have no quotes."""

    brackets: str = ""
    """A value that starts with one of these characters is a JSON array or object."""
    fits: Callable[[str], bool] | None = None
    """Whether a text is JSON, other than a string, that the schema allows. Without this, any text is a string."""


@dataclass(frozen=True)
class Parameters:
    declared: Mapping[str, Parameter] = field(default_factory=dict)
    other: Parameter = Parameter()


class ArgumentReader:
    """The JSON that it gives to `sink` is a whole object only once the arguments have ended."""

    def __init__(
        self, syntax: Syntax, calls: Calls, scanner: Scanner, unmark: Mapping[int, str], sink: Callable[[str], object]
    ) -> None:
        self._syntax, self._calls, self._scanner, self._unmark, self._sink = syntax, calls, scanner, unmark, sink

    @property
    def start(self) -> str:
        """A regex for what can follow a call's head. It tells where a name ends."""
        if isinstance(notation := self._calls.arguments, TaggedArguments):
            return "|".join(map(self._syntax.regex, (notation.open.partition("{key}")[0], *self._calls.tails)))
        return r"\s*\{"

    def read(self, parameters: Parameters) -> Reader[None]:
        if isinstance(notation := self._calls.arguments, TaggedArguments):
            yield from self._read_tagged(notation, parameters)
        elif notation.quote == '"':
            yield from self._read_json()
        else:
            yield from self._read_with_bare_keys(self._syntax.regex(notation.quote))

    def _read_json(self) -> Reader[None]:
        """An object or an array."""
        scanner, depth = self._scanner, 0
        yield from scanner.expect(r"\s*(?=[\[{])")
        while True:
            sign = (yield from scanner.until(r'["{}\[\]]', self._copy))[0]
            self._sink(sign)
            if sign == '"':
                while (ending := (yield from scanner.until(r'\\.|"', self._copy))[0]) != '"':
                    self._sink(ending)
                self._sink('"')
            elif not (depth := depth + (1 if sign in "{[" else -1)):
                return

    def _read_with_bare_keys(self, quote: str) -> Reader[None]:
        token = rf"\s*(?:(?P<sign>[{{}}\[\],:])|{quote}|(?P<word>{BARE_KEY})(?=\s*(?P<next>[:,\]}}])))"
        depth = 0
        while True:
            found = yield from self._scanner.expect(token)
            if word := found["word"]:
                self._sink(json.dumps(word) if found["next"] == ":" else _PYTHON_WORDS.get(word, word))
            elif sign := found["sign"]:
                self._sink(f"{sign} " if sign in ",:" else sign)
                if not (depth := depth + (sign in "{[") - (sign in "}]")):
                    return
            else:
                yield from self._read_string(quote)

    def _read_tagged(self, tags: TaggedArguments, parameters: Parameters) -> Reader[None]:
        scanner, padding, separator = self._scanner, escape(tags.padding), ""
        tails = "|".join(map(self._syntax.regex, self._calls.tails))
        open_or_end = f"{self._syntax.regex(tags.open, key='(?P<key>.+?)')}|(?={tails})"
        close = f"(?:{padding})?{self._syntax.regex(tags.close)}"
        self._sink("{")
        while key := (yield from scanner.expect(open_or_end))["key"]:
            self._sink(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
            separator = ", "
            yield from scanner.take(padding)
            yield from self._read_value(parameters.declared.get(key, parameters.other), close)
        self._sink("}")

    def _read_value(self, parameter: Parameter, close: str) -> Reader[None]:
        scanner, fits = self._scanner, parameter.fits
        if parameter.brackets and (yield from scanner.take(f"(?=[{escape(parameter.brackets)}])")):
            yield from self._read_json()
            yield from scanner.expect(close)
        elif fits and (yield from scanner.take(rf"(?=\s*[\[{{]|{BARE_KEY}{close})")):
            parts: list[str] = []
            yield from scanner.until(close, parts.append)
            text = "".join(parts).translate(self._unmark)
            value = _PYTHON_WORDS.get(text, text.strip())
            self._sink(value if fits(value) else json.dumps(text, ensure_ascii=False))
        else:
            yield from self._read_string(close)

    def _read_string(self, close: str) -> Reader[None]:
        self._sink('"')
        yield from self._scanner.until(close, self._copy_escaped)
        self._sink('"')

    def _copy(self, text: str) -> None:
        self._sink(text.translate(self._unmark))

    def _copy_escaped(self, text: str) -> None:
        self._sink(json.dumps(text.translate(self._unmark), ensure_ascii=False)[1:-1])
