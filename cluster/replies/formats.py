"""How each family of models writes its reasoning and its tool calls. The parser and the grammar both follow from this.

Markers are patterns: text as the chat template writes it, in which white space may vary or be missing. `{name}`
stands for a tool's name, `{key}` for a parameter's, and `{id}` for an id that the model makes up.
"""

from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Reasoning:
    open: str
    close: str


@dataclass(frozen=True)
class Frame:
    """The headers of a model that puts all of its text into messages."""

    opens: tuple[str, ...]
    preamble: str = ""
    """It opens a message that more may follow, such as a call."""
    close: str = ""
    """It ends such a message."""


@dataclass(frozen=True)
class JsonArguments:
    quote: str = '"'
    """With any other quote, keys are bare and strings have no escapes."""


@dataclass(frozen=True)
class TaggedArguments:
    """Each parameter has tags of its own. A string stands as it is, and any other value as JSON."""

    open: str
    close: str
    padding: str = ""
    """It stands on both sides of a value, and is no part of it."""


@dataclass(frozen=True)
class Calls:
    """A group of calls is the opening, a head, arguments, a tail, any further calls, and the closing."""

    opening: str
    """Without one, a call is known by its whole head, and only at the start of a message."""
    heads: tuple[str, ...]
    arguments: JsonArguments | TaggedArguments = JsonArguments()
    tails: tuple[str, ...] = ()
    next_head: str = ""
    """The head of a further call in the same group. Without one, each call has an opening of its own."""
    closing: str = ""
    ends: tuple[str, ...] = ()
    """Tokens with which the model waits for results. Some models' files do not list them as EOS."""
    ids: Literal["any", "nine characters", "name and count"] = "any"
    """The ids that the chat template takes back."""
    shortened: "Calls | None" = None
    """The same calls as the model writes them when it skips the opening in the middle of free text."""

    @property
    def spellings(self) -> tuple["Calls", ...]:
        return (self, self.shortened) if self.shortened else (self,)


@dataclass(frozen=True)
class ReplyFormat:
    reasoning: Reasoning | None = None
    calls: Calls | None = None
    frame: Frame | None = None


THINK = Reasoning("<think>", "</think>")
MISTRAL_THINK = Reasoning("[THINK]", "[/THINK]")
GEMMA_THOUGHT = Reasoning("<|channel>thought", "<channel|>")

HERMES = Calls("<tool_call>", ('\n{"name": "{name}", "arguments":',), tails=("}\n</tool_call>",))
_FUNCTION_TAGS = Calls(
    "<function=",
    ("{name}>",),
    TaggedArguments("\n<parameter={key}>", "</parameter>", padding="\n"),
    tails=("\n</function>\n</tool_call>",),
)
QWEN_XML = replace(_FUNCTION_TAGS, opening="<tool_call>", heads=("\n<function={name}>",), shortened=_FUNCTION_TAGS)
GLM = Calls(
    "<tool_call>",
    ("{name}",),
    TaggedArguments("\n<arg_key>{key}</arg_key>\n<arg_value>", "</arg_value>"),
    tails=("\n</tool_call>",),
    ends=("<|observation|>",),
)
LLAMA = Calls(
    "",
    tuple(
        f'{tag}{{{kind}"name": "{{name}}", "parameters":'
        for tag in ("", "<|python_tag|> ")
        for kind in ("", '"type": "function", ')
    ),
    tails=("}",),
    ends=("<|eom_id|>",),
)
MISTRAL_LIST = Calls(
    "[TOOL_CALLS]",
    (' [{"name": "{name}", "arguments":',),
    tails=(', "id": "{id}"}', "}"),
    next_head=', {"name": "{name}", "arguments":',
    closing="]",
    ids="nine characters",
)
MISTRAL = Calls("[TOOL_CALLS]", ("{name}[ARGS]",), ids="nine characters")
MISTRAL_WITH_IDS = replace(MISTRAL, heads=("{name}[CALL_ID]{id}[ARGS]", *MISTRAL.heads))


def _deepseek(head: str, tail: str) -> Calls:
    head, tail = f"\n<｜tool▁call▁begin｜>{head}", f"{tail}<｜tool▁call▁end｜>"
    return Calls("<｜tool▁calls▁begin｜>", (head,), tails=(tail,), next_head=head, closing="\n<｜tool▁calls▁end｜>")


DEEPSEEK_V3 = _deepseek("function<｜tool▁sep｜>{name}\n```json", "\n```")
DEEPSEEK_V3_1 = _deepseek("{name}<｜tool▁sep｜>", "")
_KIMI_HEAD = "\n<|tool_call_begin|>functions.{name}:{id}<|tool_call_argument_begin|>"
KIMI = Calls(
    "<|tool_calls_section_begin|>",
    (_KIMI_HEAD,),
    tails=("<|tool_call_end|>",),
    next_head=_KIMI_HEAD,
    closing="\n<|tool_calls_section_end|>",
    ids="name and count",
)
GEMMA = Calls("<|tool_call>", ("call:{name}",), JsonArguments('<|"|>'), ("<tool_call|>",), ends=("<|tool_response>",))
FUNCTION_GEMMA = Calls(
    "<start_function_call>",
    ("call:{name}",),
    JsonArguments("<escape>"),
    tails=("<end_function_call>",),
    ends=("<start_function_response>",),
)
HARMONY = ReplyFormat(
    Reasoning("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    Calls(
        "",
        tuple(
            f"{address}{kind}<|message|>"
            for address in ("<|channel|>commentary to=functions.{name}", " to=functions.{name}<|channel|>commentary")
            for kind in (" <|constrain|>json", " json", "")
        ),
        ends=("<|call|>",),
    ),
    Frame(
        tuple(f"<|channel|>final{kind}<|message|>" for kind in ("", " <|constrain|>json", " <|constrain|>JSON")),
        preamble="<|channel|>commentary<|message|>",
        close="<|end|><|start|>assistant",
    ),
)

# A model has the first format of each table whose signs its chat template holds.
FORMATS_BY_SIGNS: dict[tuple[str, ...], ReplyFormat] = {("<|channel|>", "<|message|>"): HARMONY}
REASONING_BY_SIGNS: dict[tuple[str, ...], Reasoning] = {
    ("</think>",): THINK,
    ("<think>",): THINK,
    ("[/THINK]",): MISTRAL_THINK,
    ("<channel|>",): GEMMA_THOUGHT,
}
CALLS_BY_SIGNS: dict[tuple[str, ...], Calls] = {
    ("<tool_call>", "<function=", "<parameter="): QWEN_XML,
    ("<tool_call>", "<arg_key>"): GLM,
    ("<tool_call>",): HERMES,
    ("[TOOL_CALLS]", "[CALL_ID]"): MISTRAL_WITH_IDS,
    ("[TOOL_CALLS]", "[ARGS]"): MISTRAL,
    ("[TOOL_CALLS]",): MISTRAL_LIST,
    ("<｜tool▁calls▁begin｜>", "```json"): DEEPSEEK_V3,
    ("<｜tool▁calls▁begin｜>",): DEEPSEEK_V3_1,
    ("<|tool_calls_section_begin|>",): KIMI,
    ("<|tool_call>",): GEMMA,
    ("<start_function_call>",): FUNCTION_GEMMA,
    ('"parameters"', "ipython"): LLAMA,
    ("<|python_tag|>",): LLAMA,
}
