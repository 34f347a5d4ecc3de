"""The kinds of tool in the Responses API, each as a plain function that the model can call."""

from dataclasses import dataclass

from shardstep.cluster.api.errors import InvalidRequest
from shardstep.cluster.api.sizes import MAX_TOOLS
from shardstep.cluster.openai.fields import Json, malformed, without_nulls
from shardstep.cluster.translations.conversation import unsupported, without_types

# OpenAI would run these itself, and Codex offers them unasked. The model is not told of them.
_LEFT_OUT = ("web_search", "image_generation", "tool_search")
CUSTOM_ARGUMENT = "input"


@dataclass(frozen=True)
class Tool:
    name: str
    namespace: str | None = None
    is_custom: bool = False
    """A custom tool takes free text. The model sees a function with that text as its one argument."""


def function_name(name: str, namespace: object) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace and isinstance(namespace, str) else name


class Toolbox:
    def __init__(self, tools: list[object]) -> None:
        self.functions: list[Json] = []
        """As a chat completion has them."""
        self.by_function: dict[str, Tool] = {}
        self.served = without_types(tools, _LEFT_OUT)
        match self.served, tools:
            case [], [{"type": kind}, *_]:
                raise unsupported(kind, "A tool", "tools")
        for tool in self.served:
            match tool:
                case {"type": "namespace", "name": str() as namespace, "tools": [*members], **rest}:
                    for member in members:
                        self._add(member, namespace)
                    if members and isinstance(about := rest.get("description"), str) and about:
                        first = self.functions[-len(members)]["function"]  # Templates have no place for it but this.
                        first["description"] = f"About {namespace}: {about}\n{first.get('description', '')}".rstrip()
                case _:
                    self._add(tool, None)

    def read_choice(self, choice: object) -> object:
        match choice:
            case None | "auto" | "none" | "required":
                return choice
            case {"type": "allowed_tools", "mode": mode, "tools": [*tools]}:
                allowed = [self._refer_to(tool) for tool in without_types(tools, _LEFT_OUT)]
                return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": allowed}}
        return self._refer_to(choice)

    def _refer_to(self, reference: object) -> Json:
        match reference:
            case {"type": "function" | "custom", "name": str() as name, **rest}:
                return {"type": "function", "function": {"name": function_name(name, rest.get("namespace"))}}
        raise malformed("tool_choice", "auto, none, required, allowed_tools, a function or a custom tool", reference)

    def _add(self, tool: object, namespace: str | None) -> None:
        match tool:
            case {"type": "function" as kind, "name": str() as name, **rest}:
                fields = {key: rest.get(key) for key in ("description", "parameters", "strict")}
            case {"type": "custom" as kind, "name": str() as name, **rest}:
                fields = _describe_custom(rest.get("description"), rest.get("format"))
            case {"type": kind} if kind not in ("function", "custom", "namespace"):
                raise unsupported(kind, "A tool", "tools")
            case _:
                raise malformed("tools", "an object with a type and a name", tool, "A tool")
        if len(self.functions) == MAX_TOOLS:
            raise InvalidRequest(f"There may be at most {MAX_TOOLS:,} tools.", "tools")
        flat_name = function_name(name, namespace)
        self.by_function[flat_name] = Tool(name, namespace, is_custom=kind == "custom")
        self.functions.append({"type": "function", "function": {"name": flat_name, **without_nulls(fields)}})


def _describe_custom(description: object, text_format: object) -> Json:
    argument = {"type": "string", "description": "The tool's whole input, as plain text."}
    match text_format:
        case {"type": "grammar", "syntax": "regex", "definition": str() as regex}:
            argument["pattern"] = f"^(?:{regex})$"
        case {"type": "grammar", "syntax": "lark", "definition": str() as grammar}:
            argument["description"] += f" It must follow this Lark grammar:\n{grammar}"
        case None | {"type": "text"}:
            pass
        case _:
            raise malformed("tools", "text, or a grammar in lark or regex", text_format, "A custom tool's format")
    parameters = {"type": "object", "properties": {CUSTOM_ARGUMENT: argument}, "required": [CUSTOM_ARGUMENT]}
    return {"description": description, "parameters": parameters}
