"""From transformers' `response_template` to a `ReplyFormat`.

transformers only reads replies, so its templates give markers as regexes. A grammar must also write them, so each regex
is turned back into the texts that it matches.
"""

import re
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from shardstep.cluster.replies.formats import Calls, Frame, JsonArguments, Reasoning, ReplyFormat, TaggedArguments

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_FIELDS = ("content", "tool_calls", *_REASONING_FIELDS)
_ATOM = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]])*\]|\((?:\?(?:P?<\w+>|:|<?[=!]))?|.", re.DOTALL)
_QUANTIFIER = re.compile(r"(?:[*+?]|\{\d*,?\d*\})[?+]?")
_MAX_SPELLINGS = 16


def convert(template: Any) -> ReplyFormat:
    """Raises `ValueError` at what no grammar could be made for."""
    if not isinstance(template, Mapping) or not isinstance(fields := template.get("fields"), Mapping):
        raise ValueError("it must be a JSON object with fields.")
    for name in fields:
        if name not in _FIELDS and (meant := get_close_matches(name, _FIELDS, 1, cutoff=0.8)):
            raise ValueError(f"it has the field {name}. Did you mean {meant[0]}?")
    try:
        thoughts = [fields[name] for name in _REASONING_FIELDS if name in fields]
        reasoning = [Reasoning(_markers(each, "open")[0], _markers(each, "close")[0]) for each in thoughts]
        opens = _markers(fields.get("content", {}), "open", is_needed=False)
        calls = _convert_calls(fields["tool_calls"]) if "tool_calls" in fields else None
    except (LookupError, TypeError, AttributeError, re.error) as error:
        raise ValueError(f"a field is not as transformers describes it ({type(error).__name__}: {error}).") from None
    return ReplyFormat(reasoning[0] if reasoning else None, calls, Frame(tuple(opens)) if opens else None)


def _convert_calls(field: Mapping[str, Any]) -> Calls:
    content, options = field.get("content", "text"), field.get("content_args", {})
    transform = field.get("transform") or "{content}"
    function = transform.get("function", transform) if isinstance(transform, Mapping) else transform
    name, arguments = ("{content.name}", "{content.arguments}")
    if isinstance(function, Mapping):
        name, arguments = function["name"], function["arguments"]
    opens, closes = _markers(field, "open", is_needed=False), _markers(field, "close", is_needed=False)
    if content not in ("json", "xml-inline"):
        raise ValueError(f"the content of tool_calls must be json or xml-inline, not {content}.")
    if arguments == "{content}":
        heads = [each.replace(name, "{name}") for each in _markers(field, "open") if name in each]
        notation = _convert_tags(options["tag_pattern"]) if content == "xml-inline" else _convert_json(options)
        if content == "xml-inline":
            closes = _markers(field, "close")
        opening = re.match(r"<[^<>{]*>|\[[^\[\]{]*\]|", heads[0])[0]  # type: ignore[index]  # It matches any text.
        heads = [head.removeprefix(opening) for head in heads if head.startswith(opening)]
        return Calls(opening, tuple(heads), notation, tuple(f" {each}" for each in closes))
    name, arguments = (each.strip("{}").removeprefix("content.") for each in (name, arguments))
    head, opening = f'{{"{name}": "{{name}}", "{arguments}":', opens[0] if opens else ""
    close = f" {closes[0]}" if closes else ""
    if field.get("transform_each"):
        return Calls(opening, (f" [ {head}",), tails=("}",), next_head=f", {head}", closing=f" ]{close}")
    return Calls(opening, (f" {head}",), tails=(f"}}{close}",))


def _convert_json(options: Mapping[str, Any]) -> JsonArguments:
    if not options.get("unquoted_keys") or not (delimiters := options.get("string_delims")):
        return JsonArguments()
    if delimiters[0][0] != delimiters[0][1]:
        raise ValueError("string_delims must open and close with the same text.")
    return JsonArguments(delimiters[0][0])


def _convert_tags(pattern: str) -> TaggedArguments:
    before, value, after = _Speller(pattern).read()[0].partition("{value}")
    if "{key}" not in before or before.rstrip().endswith("{key}") or not value or not after.strip():
        raise ValueError("tag_pattern must have a key and then a value, each with a marker after it.")
    return TaggedArguments(f" {before.strip()}", after.strip(), padding="\n" if before[-1].isspace() else "")


def _markers(field: Mapping[str, Any], key: str, is_needed: bool = True) -> list[str]:
    given = _Speller(field[f"{key}_pattern"]).read() if f"{key}_pattern" in field else field.get(key, [])
    markers = [each.strip() for each in ([given] if isinstance(given, str) else given) if each.strip()]
    if is_needed and not markers:
        raise ValueError(f"a field lacks its {key} or {key}_pattern.")
    return list(dict.fromkeys(markers))


class _Speller:
    """The texts that a regex matches. A named group becomes a slot, and any white space a single space."""

    def __init__(self, pattern: str) -> None:
        self._pattern, self._position = pattern, 0

    def read(self) -> list[str]:
        """Up to the end of the group."""
        finished: list[str] = []
        texts = [""]
        while (atom := self._take(_ATOM)) not in ("", ")"):
            if atom == "|":
                finished, texts = finished + texts, [""]
                continue
            options, quantifier = self._spell(atom), self._take(_QUANTIFIER)
            if quantifier.startswith(("*", "?")) and options != [" "]:
                options = [*options, ""]
            texts = [text + option for text in texts for option in options][:_MAX_SPELLINGS]
        return finished + texts

    def _spell(self, atom: str) -> list[str]:
        if atom.startswith("("):
            inner, name = self.read(), re.search(r"<(\w+)>", atom)
            return [f"{{{name[1]}}}"] if name else [""] if atom[-1] in "=!" else inner
        if atom in ("^", "$", r"\A", r"\Z", r"\b"):
            return [""]
        if atom == r"\d":
            return ["0"]
        if atom == "." or re.fullmatch(r"\\[SwWD]|\[.+\]|\\[snt]", atom, re.DOTALL):
            is_space = any(re.fullmatch(atom, each) for each in " \n\t") and not re.fullmatch(atom, "a")
            return [" "] if is_space else []  # Any other class could stand for anything, so it must be optional.
        return [atom[-1]]

    def _take(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self._pattern, self._position)
        self._position = found.end() if found else self._position
        return found[0] if found else ""
