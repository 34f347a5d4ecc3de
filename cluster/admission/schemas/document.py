"""Reading a JSON schema: its references and combinations are resolved into plain alternatives, called shapes."""

import json
import time
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from shardstep.cluster.admission.schemas import probes, scalars
from shardstep.cluster.api.errors import brief

Schema = dict[str, Any] | bool

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_MAX_ENTRIES = 5_000_000  # Bounds the memory of all shapes, in pointers. A shape itself counts as 100.
_COMBINERS = ("$ref", "allOf", "anyOf", "oneOf")
_UNENFORCEABLE = (
    *("if", "contains", "dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
)
_KINDS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("allOf", "anyOf", "oneOf", "enum", "prefixItems"), (list,)),
    **dict.fromkeys(("properties", "patternProperties"), (dict,)),
    **dict.fromkeys(("additionalProperties", "additionalItems", "propertyNames", "not"), (dict, bool)),
    **dict.fromkeys(("minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties"), (int,)),
    **dict.fromkeys(("minimum", "maximum", "multipleOf"), (int, float)),
    **dict.fromkeys(("exclusiveMinimum", "exclusiveMaximum"), (int, float, bool)),  # Draft 4 has flags.
    **dict.fromkeys(("$ref", "pattern", "format"), (str,)),
    "type": (str, list),
    "items": (dict, bool, list),
    "required": (list, bool),  # Draft 3 has a flag, which is passed over.
}


class Shape:
    """The values that fit every one of `parts` by its own keywords, and none of `rivals`."""

    def __init__(self, document: "Document", parts: list[dict[str, Any]], rivals: list[Schema]) -> None:
        self._document, self.parts, self.rivals = document, parts, rivals

    def with_part(self, part: dict[str, Any]) -> "Shape":
        return Shape(self._document, [*self.parts, part], self.rivals) if part else self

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
        names = self._document.shapes(self.stated("propertyNames"))
        numeric = [each for each in names if each.types <= {"integer", "number"} and not each.rivals]
        return dict.fromkeys(json.dumps(value) for each in numeric for value in (each.values or {}).values())

    @cached_property
    def tags(self) -> dict[str, frozenset[str]]:
        """The properties whose values are listed, each with their canonical texts."""
        listed = {key: [shape.values for shape in self._document.shapes(self.member(key))] for key in self.declared}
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
        """Whether the parts allow this value. The rivals are not asked."""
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
    """One user's schema. Its methods raise `ValueError` at what cannot be enforced, or when time is up."""

    def __init__(self, root: dict[str, Any], max_cpu_seconds: float) -> None:
        self._max_cpu_seconds, self._began = max_cpu_seconds, time.thread_time()
        self._places: dict[int, tuple[str, str]] = {}
        """The JSON pointer and the base URI of each object."""
        self._named: dict[str, Any] = {"": root}
        self._shapes: dict[int, list[Shape] | None] = {}
        self._answers: dict[str, bool] = {}
        self._num_entries = 0
        self._index(root, "#", "")

    def shapes(self, schemas: Iterable[Schema]) -> list[Shape]:
        """The alternatives for a value that fits all of these schemas."""
        shapes = None
        for schema in schemas:
            if schema is not True:
                shapes = self._shapes_of(schema) if shapes is None else self._both(shapes, self._shapes_of(schema))
        return [Shape(self, [], [])] if shapes is None else shapes

    def fits(self, value: Any, schemas: Iterable[Schema]) -> bool:
        return any(shape.fits(value) and not self.fits_any(value, shape.rivals) for shape in self.shapes(schemas))

    def fits_any(self, value: Any, schemas: Iterable[Schema]) -> bool:
        self.check_time()
        return any(self.fits(value, [schema]) for schema in schemas)

    def is_satisfiable(self, schema: dict[str, Any]) -> bool:
        if (text := json.dumps(schema)) not in self._answers:
            self.check_time()
            self._answers[text] = probes.is_satisfiable(schema)
        return self._answers[text]

    def place_of(self, schema: Schema) -> str:
        return self._places.get(id(schema), ("#", ""))[0]

    def check_time(self) -> None:
        if time.thread_time() - self._began > self._max_cpu_seconds:
            raise ValueError(f"it is too costly: resolving its alternatives takes over {self._max_cpu_seconds} s.")

    def _index(self, node: Any, pointer: str, base: str) -> None:
        if isinstance(node, dict):
            if isinstance(uri := node.get("$id"), str):
                self._named[urljoin(base, uri).removesuffix("#")] = node
                base = urldefrag(urljoin(base, uri)).url
            if isinstance(node.get("$anchor"), str):
                self._named[f"{base}#{node['$anchor']}"] = node
            self._places[id(node)] = pointer, base
        for key, child in _children(node):
            self._index(child, f"{pointer}/{key!s:.60}", base)

    def _target(self, schema: dict[str, Any]) -> Any:
        reference, base = schema["$ref"], self._places[id(schema)][1]
        uri, fragment = (base, reference[1:]) if reference.startswith("#") else urldefrag(urljoin(base, reference))
        anchor, *steps = unquote(fragment).split("/")
        try:
            node = self._named[f"{uri}#{anchor}" if anchor else uri]
            for step in steps:
                node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            raise ValueError(f"the $ref {brief(reference)} names nothing within this schema.") from None
        return node

    def _shapes_of(self, schema: Any) -> list[Shape]:
        if isinstance(schema, bool):
            return [Shape(self, [], [])] if schema else []
        if not isinstance(schema, dict):
            raise ValueError(f"{brief(schema)} stands where a schema belongs.")
        if id(schema) not in self._shapes:
            self._shapes[id(schema)] = None
            self._shapes[id(schema)] = self._resolve(schema)
        if (shapes := self._shapes[id(schema)]) is None:
            raise ValueError(f"{self.place_of(schema)} refers to itself with no object or array in between.")
        return shapes

    def _resolve(self, schema: dict[str, Any]) -> list[Shape]:
        self._check_keywords(schema)
        if schema.get("not") in (True, {}):
            return []
        own = [Shape(self, [schema], [schema["not"]] if "not" in schema else [])]
        shapes = self.shapes([])
        # Properties are written in the order in which the schema names them.
        for keyword in dict.fromkeys([*schema, "properties"]):
            if keyword == "properties":
                shapes = self._both(shapes, own)
            elif keyword in _COMBINERS:
                shapes = self._both(shapes, self._combine(schema, keyword))
        return shapes

    def _combine(self, schema: dict[str, Any], keyword: str) -> list[Shape]:
        if keyword in ("$ref", "allOf"):
            return self.shapes([self._target(schema)] if keyword == "$ref" else schema[keyword])
        shapes, branches = [], schema[keyword]
        for index, branch in enumerate(branches):
            rivals = branches[:index] + branches[index + 1 :] if keyword == "oneOf" else []
            shapes += [self._new_shape(shape.parts, shape.rivals + rivals) for shape in self._shapes_of(branch)]
        return shapes

    def _both(self, first: list[Shape], second: list[Shape]) -> list[Shape]:
        shapes = []
        for one in first:
            self.check_time()
            for other in second:
                parts = {id(part): part for part in one.parts + other.parts}
                shapes.append(self._new_shape(list(parts.values()), one.rivals + other.rivals))
        return shapes

    def _new_shape(self, parts: list[dict[str, Any]], rivals: list[Schema]) -> Shape:
        self._num_entries += 100 + len(parts) + len(rivals)
        if self._num_entries > _MAX_ENTRIES:
            raise ValueError("it is too costly: its anyOf, oneOf and allOf combine into too many alternatives.")
        return Shape(self, parts, rivals)

    def _check_keywords(self, schema: dict[str, Any]) -> None:
        for keyword, value in schema.items():
            if keyword in _UNENFORCEABLE:
                raise ValueError(f"{keyword}, at {self.place_of(schema)}, cannot be enforced. Leave it out.")
            is_valid = keyword not in _KINDS or type(value) in _KINDS[keyword]
            if is_valid and keyword == "type":
                is_valid = all(name in TYPES for name in ([value] if isinstance(value, str) else value))
            if keyword == "required" and isinstance(value, list):
                is_valid = all(isinstance(key, str) for key in value)
            if not is_valid:
                raise ValueError(f"{brief(value)} is not a valid {keyword}, at {self.place_of(schema)}.")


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


def _children(node: Any) -> Iterator[tuple[Any, Any]]:
    yield from node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()


def _split_items(part: dict[str, Any]) -> tuple[list[Schema], Schema]:
    """The schemas of an array's first items, and of the rest. Up to draft 7, `items` could list the first."""
    if isinstance(items := part.get("items", True), list):
        return items, part.get("additionalItems", True)
    return part.get("prefixItems", []), items
