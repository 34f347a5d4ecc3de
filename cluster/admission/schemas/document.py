"""Resolves a JSON schema's references and combinations into clauses. A value fits the schema if it fits any clause."""

import json
from collections.abc import Iterable
from functools import cached_property
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from shardstep.cluster.admission.schemas import probes, scalars
from shardstep.cluster.admission.schemas.budget import Budget
from shardstep.cluster.api.errors import brief

Schema = dict[str, Any] | bool

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_MAX_ENTRIES = 5_000_000  # Bounds the memory of all clauses, in pointers. A clause itself counts as 100.
_COMBINERS = ("$ref", "allOf", "anyOf", "oneOf")
UNENFORCEABLE = (
    *("if", "contains", "dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
)
KINDS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("allOf", "anyOf", "oneOf", "enum", "prefixItems"), (list,)),
    **dict.fromkeys(("properties", "patternProperties"), (dict,)),
    **dict.fromkeys(("additionalProperties", "additionalItems", "propertyNames", "not"), (dict, bool)),
    **dict.fromkeys(("minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties"), (int,)),
    **dict.fromkeys(("minimum", "maximum", "multipleOf"), (int, float)),
    **dict.fromkeys(("exclusiveMinimum", "exclusiveMaximum"), (int, float, bool)),  # Draft 4 has flags.
    **dict.fromkeys(("$ref", "pattern", "format"), (str,)),
    "type": (str, list),
    "items": (dict, bool, list),
    "required": (list, bool),  # Draft 3 has a flag, which is ignored.
}


class Clause:
    """The values that fit every one of `parts` by its own keywords, and none of `exclusions`."""

    def __init__(self, document: "Document", parts: list[dict[str, Any]], exclusions: list[Schema]) -> None:
        self._document, self.parts, self.exclusions = document, parts, exclusions

    def with_part(self, part: dict[str, Any]) -> "Clause":
        return Clause(self._document, [*self.parts, part], self.exclusions) if part else self

    def stated(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def bounds(self, noun: str) -> tuple[int, float]:
        """The least and the most `Items`, `Properties` or `Length`."""
        return max(self.stated(f"min{noun}"), default=0), min(self.stated(f"max{noun}"), default=float("inf"))

    @cached_property
    def types(self) -> frozenset[str]:
        lists = ([each] if isinstance(each, str) else each for each in self.stated("type"))
        return frozenset(TYPES).intersection(*([*each, "integer"] if "number" in each else each for each in lists))

    @cached_property
    def values(self) -> dict[str, Any] | None:
        """Every value that the parts allow, by its canonical text, if they are listed."""
        if not (lists := [[value] for value in self.stated("const")] + self.stated("enum")):
            return None
        first, *others = ({canonical(value): value for value in values} for values in lists)
        return {text: value for text, value in first.items() if all(text in o for o in others) and self._allows(value)}

    @cached_property
    def required(self) -> dict[str, None]:
        """The keys, as an ordered set."""
        return dict.fromkeys(key for keys in self.stated("required") if isinstance(keys, list) for key in keys)

    @cached_property
    def declared(self) -> list[str]:
        return list(dict.fromkeys([*(key for keys in self.stated("properties") for key in keys), *self.required]))

    @cached_property
    def numeric_keys(self) -> dict[str, None]:
        """pydantic gives the keys of a dict as numbers if they are an IntEnum, and reads them back from text."""
        names = self._document.clauses(self.stated("propertyNames"))
        numeric = [each for each in names if each.types <= {"integer", "number"} and not each.exclusions]
        return dict.fromkeys(json.dumps(value) for each in numeric for value in (each.values or {}).values())

    @cached_property
    def tags(self) -> dict[str, frozenset[str]]:
        """The properties that can tell a union's branches apart: those with listed values, as canonical texts."""
        listed = {key: [clause.values for clause in self._document.clauses(self.member(key))] for key in self.declared}
        return {
            key: frozenset(text for values in lists for text in values or ())
            for key, lists in listed.items()
            if None not in lists
        }

    @cached_property
    def num_prefix_items(self) -> int:
        return max((len(_split_items(part)[0]) for part in self.parts), default=0)

    def item(self, index: int) -> list[Schema]:
        """The schemas that apply to an array's item."""
        return [prefix[index] if index < len(prefix) else rest for prefix, rest in map(_split_items, self.parts)]

    def member(self, key: str) -> list[Schema]:
        """The schemas that apply to an object's value under this key."""
        schemas: list[Schema] = [key in self.numeric_keys or self._document.fits(key, self.stated("propertyNames"))]
        for part in self.parts:
            own = [part["properties"][key]] if key in part.get("properties", ()) else []
            for pattern, schema in part.get("patternProperties", {}).items():
                own += [schema] if self._document.is_satisfiable({"const": key, "pattern": pattern}) else []
            schemas += own or [part.get("additionalProperties", True)]
        return schemas

    def fits(self, value: Any) -> bool:
        """Whether the parts allow this value, whatever the exclusions say."""
        return self._allows(value) if self.values is None else canonical(value) in self.values

    def _allows(self, value: Any) -> bool:
        if (kind := type_of(value)) not in self.types:
            return False
        if kind not in ("array", "object"):
            constraints = scalars.constraints_on(kind, self.parts)
            if scalars.are_only_lengths(constraints):
                least, most = self.bounds("Length")
                return kind != "string" or least <= len(value) <= most
            return self._document.is_satisfiable({"const": value, "allOf": constraints})
        least, most = self.bounds("Items" if kind == "array" else "Properties")
        if kind == "array":
            is_whole = not any(self.stated("uniqueItems")) or len(set(map(canonical, value))) == len(value)
            inner = [(item, self.item(index)) for index, item in enumerate(value)]
        else:
            is_whole = all(key in value for key in self.required)
            inner = [(item, self.member(key)) for key, item in value.items()]
        return is_whole and least <= len(value) <= most and all(self._document.fits(*each) for each in inner)


class Document:
    """One user's schema. Its methods raise `ValueError` at what cannot be enforced, or as `Budget.spend` does."""

    def __init__(self, root: dict[str, Any], budget: Budget) -> None:
        self.budget = budget
        self._locations: dict[int, tuple[str, str]] = {}
        """The JSON pointer and the base URI of each object."""
        self._named: dict[str, Any] = {"": root}
        self._clauses: dict[int, list[Clause] | None] = {}
        self._answers: dict[str, bool] = {}
        self._num_entries = 0
        self._index(root, "#", "")

    def clauses(self, schemas: Iterable[Schema]) -> list[Clause]:
        """The alternatives for a value that fits all of these schemas."""
        clauses = None
        for schema in schemas:
            if schema is not True:
                clauses = self._clauses_of(schema) if clauses is None else self._both(clauses, self._clauses_of(schema))
        return [Clause(self, [], [])] if clauses is None else clauses

    def fits(self, value: Any, schemas: Iterable[Schema]) -> bool:
        return any(
            clause.fits(value) and not self.fits_any(value, clause.exclusions) for clause in self.clauses(schemas)
        )

    def fits_any(self, value: Any, schemas: Iterable[Schema]) -> bool:
        self.budget.spend()
        return any(self.fits(value, [schema]) for schema in schemas)

    def is_satisfiable(self, schema: dict[str, Any]) -> bool:
        if (text := json.dumps(schema)) not in self._answers:
            self.budget.spend(probes.STEPS)
            self._answers[text] = probes.is_satisfiable(schema)
        return self._answers[text]

    def pointer_to(self, schema: Schema) -> str:
        return self._locations.get(id(schema), ("#", ""))[0]

    def _index(self, node: Any, pointer: str, base: str) -> None:
        if isinstance(node, dict):
            if isinstance(uri := node.get("$id"), str):
                self._named[urljoin(base, uri).removesuffix("#")] = node
                base = urldefrag(urljoin(base, uri)).url
            if isinstance(node.get("$anchor"), str):
                self._named[f"{base}#{node['$anchor']}"] = node
            self._locations[id(node)] = pointer, base
        children = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
        for key, child in children:
            self._index(child, f"{pointer}/{key!s:.60}", base)

    def _target(self, schema: dict[str, Any]) -> Any:
        reference, base = schema["$ref"], self._locations[id(schema)][1]
        uri, fragment = (base, reference[1:]) if reference.startswith("#") else urldefrag(urljoin(base, reference))
        anchor, *steps = unquote(fragment).split("/")
        try:
            node = self._named[f"{uri}#{anchor}" if anchor else uri]
            for step in steps:
                node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            raise ValueError(f"the $ref {brief(reference)} names nothing within this schema.") from None
        return node

    def _clauses_of(self, schema: Any) -> list[Clause]:
        if isinstance(schema, bool):
            return [Clause(self, [], [])] if schema else []
        if not isinstance(schema, dict):
            raise ValueError(f"{brief(schema)} stands where a schema belongs.")
        if id(schema) not in self._clauses:
            self._clauses[id(schema)] = None
            self._clauses[id(schema)] = self._resolve(schema)
        if (clauses := self._clauses[id(schema)]) is None:
            raise ValueError(f"{self.pointer_to(schema)} refers to itself with no object or array in between.")
        return clauses

    def _resolve(self, schema: dict[str, Any]) -> list[Clause]:
        self._check_keywords(schema)
        if schema.get("not") in (True, {}):
            return []
        own = [Clause(self, [schema], [schema["not"]] if "not" in schema else [])]
        clauses = self.clauses([])
        # Properties are written in the order in which the schema names them.
        for keyword in dict.fromkeys([*schema, "properties"]):
            if keyword == "properties":
                clauses = self._both(clauses, own)
            elif keyword in _COMBINERS:
                clauses = self._both(clauses, self._combine(schema, keyword))
        return clauses

    def _combine(self, schema: dict[str, Any], keyword: str) -> list[Clause]:
        if keyword in ("$ref", "allOf"):
            return self.clauses([self._target(schema)] if keyword == "$ref" else schema[keyword])
        clauses, branches = [], schema[keyword]
        for index, branch in enumerate(branches):
            exclusions = branches[:index] + branches[index + 1 :] if keyword == "oneOf" else []
            clauses += [
                self._new_clause(clause.parts, clause.exclusions + exclusions) for clause in self._clauses_of(branch)
            ]
        return clauses

    def _both(self, first: list[Clause], second: list[Clause]) -> list[Clause]:
        clauses = []
        for one in first:
            self.budget.spend(len(second))
            for other in second:
                parts = {id(part): part for part in one.parts + other.parts}
                clauses.append(self._new_clause(list(parts.values()), one.exclusions + other.exclusions))
        return clauses

    def _new_clause(self, parts: list[dict[str, Any]], exclusions: list[Schema]) -> Clause:
        self._num_entries += 100 + len(parts) + len(exclusions)
        if self._num_entries > _MAX_ENTRIES:
            raise ValueError("it is too costly: its anyOf, oneOf and allOf combine into too many alternatives.")
        return Clause(self, parts, exclusions)

    def _check_keywords(self, schema: dict[str, Any]) -> None:
        for keyword, value in schema.items():
            if keyword in UNENFORCEABLE:
                raise ValueError(f"{keyword}, at {self.pointer_to(schema)}, cannot be enforced. Leave it out.")
            is_valid = keyword not in KINDS or type(value) in KINDS[keyword]
            if is_valid and keyword == "type":
                is_valid = all(name in TYPES for name in ([value] if isinstance(value, str) else value))
            if keyword == "required" and isinstance(value, list):
                is_valid = all(isinstance(key, str) for key in value)
            if not is_valid:
                raise ValueError(f"{brief(value)} is not a valid {keyword}, at {self.pointer_to(schema)}.")


def type_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    return {bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}.get(type(value), "null")


def canonical(value: Any) -> str:
    """A text that equal values share, as 1 and 1.0 do."""
    if isinstance(value, list):
        return f"[{','.join(map(canonical, value))}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{key!r}:{canonical(value[key])}' for key in sorted(value))}}}"
    return repr(int(value) if type_of(value) == "integer" else value)


def _split_items(part: dict[str, Any]) -> tuple[list[Schema], Schema]:
    """The schemas of an array's first items, and of the rest. Up to draft 7, `items` could list the first."""
    if isinstance(items := part.get("items", True), list):
        return items, part.get("additionalItems", True)
    return part.get("prefixItems", []), items
