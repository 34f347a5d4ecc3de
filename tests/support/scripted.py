"""Tiny models that say what a test wants.

`scripted_model` needs nothing of a request, so it suits real clients. `saying` scripts any reply on any model, but
takes a pool that has the processor `support.scripted:say`.
"""

from itertools import pairwise

import torch

from shardstep import Sampling
from support.models import EOS, byte_tokenizer, make_model

AFTER_USER, AFTER_TOOL = "<|answer|>", "<|report|>"
MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
TOOLS_TEMPLATE = """
{%- if tools %}<|turn|>system\n{{ tools | tojson }}\nCall a tool inside <tool_call></tool_call>.<eos>{% endif %}
{%- for m in messages %}
  {%- if m.role != 'assistant' %}<|turn|>{{ m.role }}\n{{ m.content }}
  {%- else %}{{ '<|report|>' if loop.previtem and loop.previtem.role == 'tool' else '<|answer|>' }}
    {%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
    {%- for call in m.tool_calls or [] -%}
      <tool_call>\n{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
      {{- '\\n' }}</tool_call>
    {%- endfor %}
  {%- endif %}<eos>
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|report|>' if messages[-1].role == 'tool' else '<|answer|>' }}{% endif %}
""".strip()
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}
TOOL_LOOP = {
    AFTER_USER: [
        *("<think>", "I need", " the weather.", "</think>", "Let me", " look."),
        *("<tool_call>", '\n{"name": "get_weather", ', '"arguments": {"city": "Pa', 'ris"}', "}\n", "</tool_call>"),
    ],
    AFTER_TOOL: ["It is", " sunny."],
}
"""It reasons, speaks and calls `WEATHER`. After a tool's result, it answers."""


def scripted_model(folder, script=TOOL_LOOP, template=TOOLS_TEMPLATE, special=("<|turn|>",), added=MARKERS, **sizes):
    """`script` goes from a prompt's last token to the pieces of the reply, which an EOS follows.

    Each piece becomes a token, and decides the next. So a piece that comes twice must have the same one after it.
    """
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    tokenizer.add_tokens([*special, *script], special_tokens=True)
    pieces = dict.fromkeys([*added, *(piece for reply in script.values() for piece in reply)])
    tokenizer.add_tokens([piece for piece in pieces if piece not in tokenizer.get_vocab()])
    chains = [[*tokenizer.convert_tokens_to_ids([cue, *reply]), EOS] for cue, reply in script.items()]
    pairs = {pair for chain in chains for pair in pairwise(chain)}
    assert len(dict(pairs)) == len(pairs), "a piece is followed by two different ones"
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 4096, "tie_word_embeddings": False} | sizes
    model = make_model("llama", **sizes)
    for name, parameter in model.named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight", "lm_head.weight")):
            parameter.zero_()
    model.model.norm.weight.fill_(1)
    for before, after in pairs:
        model.lm_head.weight[after] += 16 * torch.nn.functional.normalize(
            model.model.embed_tokens.weight[before], dim=0
        )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def say(token_ids, after):
    """A processor that makes the output begin with `token_ids`, for a prompt of `after` tokens."""

    def process(input_ids, scores):
        for token_id in token_ids[input_ids.shape[1] - after :][:1]:
            scores[0, token_id] += 1000
        return scores

    return process


def saying(pool, prompt, reply, **fields):
    """A `Sampling` under which the model answers `prompt` with the text `reply`, as far as a grammar lets it."""
    tokenize = pool._driver.tokenize
    return Sampling(processor_args={"say": {"token_ids": tokenize(reply), "after": len(tokenize(prompt))}}, **fields)
