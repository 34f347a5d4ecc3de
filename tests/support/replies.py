"""A reply in each format as its model writes it, and a way to run admission, grammar and parser without a rank."""

import random
import re
from array import array
from functools import cache
from typing import NamedTuple

import numpy

from shardstep import Chat, Sampling
from shardstep.cluster.admission.admitter import Admitter
from shardstep.cluster.admission.grammar_compiler import GrammarCompiler
from shardstep.cluster.admission.reply_planner import ReplyPlanner
from shardstep.cluster.api.checks import check_request
from shardstep.cluster.api.meter import Meter
from shardstep.cluster.models.defaults import Defaults
from shardstep.cluster.replies.finding import find_syntax
from shardstep.cluster.text.tokenizer import Tokenizer
from shardstep.cluster.text.writer import ResultWriter
from shardstep.engine.core.history import History
from shardstep.engine.core.messages import RequestTag, Sample, Segment
from shardstep.engine.sampling.grammars import Grammars, Vocabulary, unpack
from shardstep.engine.sampling.reasoning import ReasoningLimits
from support.models import byte_tokenizer

ASK = [{"role": "user", "content": "Is <think> a tag?"}]
CODE = '  if a < b:\n    say("é}\\n")\n'
QUOTED = r'"  if a < b:\n    say(\"é}\\n\")\n"'
FIRST = {"code": CODE, "line": 7, "dry": True, "tags": ["a", {"n": None}]}
FIRST_JSON = f'{{"code": {QUOTED}, "line": 7, "dry": true, "tags": ["a", {{"n": null}}]}}'
CALLS = [("edit", FIRST), ("edit_all", {})]


def tool(name, parameters=None, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


TOOLS = [
    tool(
        "edit",
        record(
            ["line"], dry={"type": "boolean"}, line={"type": "integer"}, tags={"type": "array"}, code={"type": "string"}
        ),
    ),
    tool("edit_all"),
]


class Example(NamedTuple):
    reply: str
    """It reasons "Hm,\\n so", says "  Now:" and makes `CALLS`, as far as its format can."""
    reasoning: str = "Hm,\n so"
    text: str = "  Now:"
    num_calls: int = 2


def _gemma(quote):
    return f"call:edit{{code:{quote}{CODE}{quote},dry:true,line:7,tags:[{quote}a{quote},{{n:None}}]}}"


_THOUGHT = "<think>\nHm,\n so\n</think>\n\n  Now:"
_TAGS = {"code": CODE, "line": 7, "dry": "True", "tags": '["a", {"n": null}]'}
_GLM = [
    f"<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n" for key, value in (_TAGS | {"dry": "true"}).items()
]
_BEGIN, _SEP, _END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
_NEXT = "<|end|><|start|>assistant"
EXAMPLES = {
    "hermes": Example(
        f'{_THOUGHT}\n<tool_call>\n{{"name": "edit", "arguments": {FIRST_JSON}}}\n</tool_call>\n'
        '<tool_call>{"name":"edit_all","arguments":{}}</tool_call>'
    ),
    "qwen_xml": Example(
        f"{_THOUGHT}\n\n<tool_call>\n<function=edit>\n"
        + "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in _TAGS.items())
        + "</function>\n</tool_call>\n<tool_call>\n<function=edit_all>\n</function>\n</tool_call>"
    ),
    "glm": Example(f"\n{_THOUGHT}\n<tool_call>edit\n{''.join(_GLM)}</tool_call><tool_call>edit_all</tool_call>"),
    "llama": Example(f'<|python_tag|>{{"name": "edit", "parameters": {FIRST_JSON}}}', "", "", 1),
    "llama_untagged": Example(f'{{"type": "function", "name": "edit", "parameters": {FIRST_JSON}}}', "", "", 1),
    "mistral_list": Example(
        f'  Now:[TOOL_CALLS] [{{"name": "edit", "arguments": {FIRST_JSON}, "id": "a1b2c3d4e"}}, '
        '{"name": "edit_all", "arguments": {}}]',
        reasoning="",
    ),
    "mistral_ids": Example(
        f"  Now:[TOOL_CALLS]edit[CALL_ID]a1b2c3d4e[ARGS]{FIRST_JSON}[TOOL_CALLS]edit_all[ARGS]{{}}", reasoning=""
    ),
    "mistral": Example(
        f"[THINK]Hm,\n so[/THINK]  Now:[TOOL_CALLS]edit[ARGS]{FIRST_JSON}[TOOL_CALLS]edit_all[ARGS]{{}}"
    ),
    "deepseek_v3": Example(
        f"{_THOUGHT}<｜tool▁calls▁begin｜>{_BEGIN}function{_SEP}edit\n```json\n{FIRST_JSON}\n```{_END}\n"
        f"{_BEGIN}function{_SEP}edit_all\n```json\n{{}}\n```{_END}<｜tool▁calls▁end｜>"
    ),
    "deepseek_v3_1": Example(
        f"{_THOUGHT}<｜tool▁calls▁begin｜>{_BEGIN}edit{_SEP}{FIRST_JSON}{_END}{_BEGIN}edit_all{_SEP}{{}}{_END}"
        "<｜tool▁calls▁end｜>"
    ),
    "kimi": Example(
        f"{_THOUGHT}<|tool_calls_section_begin|><|tool_call_begin|>functions.edit:0<|tool_call_argument_begin|>"
        f"{FIRST_JSON}<|tool_call_end|><|tool_call_begin|>functions.edit_all:1<|tool_call_argument_begin|>{{}}"
        "<|tool_call_end|><|tool_calls_section_end|>"
    ),
    "gemma": Example(
        "<|channel>thought\nHm,\n so\n<channel|>  Now:<|tool_call>"
        + _gemma('<|"|>')
        + "<tool_call|><|tool_call>call:edit_all{}<tool_call|>"
    ),
    "function_gemma": Example(
        f"  Now:<start_function_call>{_gemma('<escape>')}<end_function_call>"
        "<start_function_call>call:edit_all{}<end_function_call>",
        reasoning="",
    ),
    "harmony": Example(
        f"<|channel|>analysis<|message|>Hm,\n so{_NEXT}<|channel|>commentary<|message|>  Now:{_NEXT}"
        f"<|channel|>commentary to=functions.edit <|constrain|>json<|message|>{FIRST_JSON}",
        num_calls=1,
    ),
    "harmony_addressed": Example(
        f"<|channel|>analysis<|message|>Hm,\n so{_NEXT} to=functions.edit<|channel|>commentary json<|message|>"
        + FIRST_JSON,
        text="",
        num_calls=1,
    ),
}
SPELLINGS = ("special", "added", "text")
"""A marker is a special token, an added one, or text in several tokens."""
_TOKEN = re.compile(r"<(?!/?function[=>]|/?parameter| )[^<>]+>|\[/?[A-Z_]+\]")


def markers_of(name):
    return list(dict.fromkeys(_TOKEN.findall(EXAMPLES[name].reply)))


def tokenizer_for(name, spelling):
    """Its template holds the example in a comment, which shows the format."""
    tokenizer = byte_tokenizer()
    signs = EXAMPLES[name.removesuffix("_untagged")].reply
    tokenizer.chat_template = f"{{# {signs} #}}"
    if spelling != "text":
        tokenizer.add_tokens(markers_of(name), special_tokens=spelling == "special")
    tokenizer.add_tokens(["<pad>"], special_tokens=True)
    tokenizer.add_tokens(["<code>"])
    return tokenizer


@cache
def bench_for(name, spelling="added"):
    return Bench(tokenizer_for(name, spelling))


class _EndingTokenizer(Tokenizer):
    """A reply depends only on how its prompt ends, so a chat is its contents and the argument `opening`."""

    def encode(self, prompt, *options):
        if isinstance(prompt, Chat):
            ending = "" if prompt.continue_last else f"<eos>assistant:{(prompt.template_args or {}).get('opening', '')}"
            prompt = "<eos>".join(message["content"] for message in prompt.messages) + ending
        return super().encode(prompt, *options)


class Bench:
    def __init__(self, reference, response_template=None):
        self.reference, self.tokenizer, self.eos = reference, _EndingTokenizer(reference), reference.eos_token_id
        vocabulary = Vocabulary(self.tokenizer.to_json(), len(reference), (self.eos,))
        self.syntax, compiler = find_syntax(reference, response_template), GrammarCompiler(vocabulary)
        planner, defaults = ReplyPlanner(self.syntax, self.tokenizer, compiler), Defaults(Sampling(), (self.eos,))
        self.admitter = Admitter(self.tokenizer, defaults, len(reference), 1 << 20, 1 << 20, (), compiler, planner)
        self.grammars = Grammars(vocabulary)
        self.limits = ReasoningLimits(self.grammars)

    def encode(self, text):
        return self.reference.encode(text, add_special_tokens=False)

    def resolve(self, chat, **fields):
        return self.admitter.resolve(check_request(chat, Sampling(**fields), None, 0, None, None))

    def run(self, chat, choose, **fields):
        """The result, and its chunks. `choose` is given whether each token is allowed."""
        request, command, plan = self.resolve(chat, **fields)
        writer = ResultWriter(request, command, self.tokenizer, Meter(), 0, plan)
        history, rule = History(command.token_ids, command.num_prompt_tokens), command.rule
        segment = Segment(0, 0, array("i"), [], rule, range(0), True, history, RequestTag())
        cursors, chunks, size = writer.buffer.new_cursors(), [], len(self.reference)
        while writer.buffer.summary is None:
            allowed = unpack(self.grammars.allowed(segment), size) if rule.grammar else numpy.ones(size, bool)
            forced = self.limits.forced_token(segment) if rule.reasoning_limit >= 0 else None
            token_id = choose(allowed) if forced is None else forced
            assert allowed[token_id], self.reference.decode([*history.token_ids[command.num_prompt_tokens :], token_id])
            history.token_ids.append(token_id)
            is_full = len(history.token_ids) >= command.max_length
            reason = "stop" if token_id in rule.stop_token_ids else "length" if is_full else None
            writer.add_token(0, Sample(token_id), reason, 0, lambda: None)
            chunks += writer.buffer.read_chunks(cursors)
        return writer.buffer.read_result(), chunks

    def hear(self, reply, chat=None, **fields):
        """The result if the model says this and stops. The grammar must allow it."""
        token_ids = iter([*(self.encode(reply) if isinstance(reply, str) else reply), self.eos])
        return self.run(chat or Chat(ASK, TOOLS), lambda allowed: next(token_ids), **fields)[0]

    def allows(self, reply, chat, **fields):
        matcher = self.grammars.compile(self.resolve(chat, **fields)[1].rule.grammar)
        token_ids = self.encode(reply)
        return matcher.try_consume_tokens(token_ids) == len(token_ids) and matcher.is_accepting()

    def ramble(self, chat, seed, **fields):
        """The choice of a model that takes any token that is allowed, but is keen on markers and on closing things."""
        generator, weights = random.Random(seed), numpy.ones(len(self.reference))
        weights[[*self.encode('"}],\n'), *self.syntax.whole_tokens]] = 12
        markers = [self.encode(each) for each in ("\n</parameter>", "</arg_value>", '<|"|>', "<escape>", "<tool_call>")]
        markers += [self.encode(each) for each in ("</think>", "[/THINK]", "<channel|>", _NEXT, "null", "12", "[1]")]
        intended = []

        def choose(allowed):
            if not intended and generator.random() < 0.6:
                intended.extend(generator.choice(markers))
            if intended and allowed[intended[0]]:
                return intended.pop(0)
            intended.clear()
            token_ids = numpy.flatnonzero(allowed)
            return generator.choices(token_ids.tolist(), weights[token_ids].tolist())[0]

        return self.run(chat, choose, **fields)[0].choices[0]
