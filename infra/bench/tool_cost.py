"""What holding tool calls to their schemas costs: 32 requests at once, each offered 32 tools, on SmolLM2.

The model gets a template with Hermes-style calls. For comparison, the same chats are rendered and sent as token ids,
which have neither a grammar nor a parser, and each runs for as many tokens. Rounds alternate, with prompts cached.
"""

import argparse
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardstep import Chat, Pool, Sampling

TEMPLATE = """
{%- if tools %}<|im_start|>system
You can call these tools inside <tool_call></tool_call>: {{ tools | map(attribute='function.name') | join(', ') }}.
{{- '<|im_end|>\\n' }}
{%- endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}<|im_end|>
{% endfor %}<|im_start|>assistant
"""
NOUNS = ("file", "issue", "branch", "table", "event", "message", "invoice", "image")
VERBS = ("read", "write", "search", "delete")


def make_tool(verb: str, noun: str) -> dict[str, Any]:
    text, count = {"type": "string"}, {"type": "integer", "minimum": 0}
    change = {"type": "object", "properties": {"old": text, "new": text, "line": count}, "required": ["old", "new"]}
    properties = {
        f"{noun}_name": text,
        "reason": text,
        f"{verb}_mode": {"enum": [f"{verb}_all", f"first_{noun}", "dry_run"]},
        "limit": count | {"maximum": 100 * len(noun)},
        "labels": {"type": "array", "items": text},
        "changes": {"type": "array", "items": change},
        "since": {"anyOf": [text | {"format": "date"}, {"type": "null"}]},
        "force": {"type": "boolean"},
    }
    parameters = {"type": "object", "properties": properties, "required": [f"{noun}_name", "reason"]}
    return {"type": "function", "function": {"name": f"{verb}_{noun}", "parameters": parameters}}


def compare(pool: Pool, tool_choice: str, num_rounds: int, max_tokens: int) -> None:
    tools = [make_tool(verb, noun) for verb in VERBS for noun in NOUNS]
    asks = [f"Please {verb} the {noun} about our trip, and explain at length why." for verb in VERBS for noun in NOUNS]
    chats = [Chat([{"role": "user", "content": ask}], tools, tool_choice) for ask in asks]
    tokenize = pool._driver.tokenize
    pool.generate(list(map(tokenize, chats)), Sampling(max_tokens=1))
    ratios = []
    for seed in range(num_rounds + 1):
        began = time.perf_counter()
        samplings = [Sampling(max_tokens=max_tokens, seed=32 * seed + i, temperature=0.7) for i in range(len(chats))]
        results = [handle.result() for handle in list(map(pool.submit, chats, samplings))]
        middle = time.perf_counter()
        lengths = [result.usage.completion_tokens for result in results]
        samplings = [replace(each, max_tokens=n, ignore_eos=True) for each, n in zip(samplings, lengths, strict=True)]
        for handle in list(map(pool.submit, map(tokenize, chats), samplings)):
            handle.result()
        held, free = sum(lengths) / (middle - began), sum(lengths) / (time.perf_counter() - middle)
        num_calls = sum(len(result.choices[0].tool_calls) for result in results)
        label = f"round {seed}" if seed else "first use"
        print(f"{tool_choice}, {label}: {held:.0f} tokens/s with tools, {free:.0f} without; {num_calls} whole calls")
        ratios += [held / free] if seed else []
    print(f"{tool_choice}: the median loss is {1 - statistics.median(ratios):.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--max-tokens", type=int, default=64)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        (template := Path(folder, "template.jinja")).write_text(TEMPLATE.lstrip() + "\n")
        with Pool(arguments.model, chat_template=str(template), cache_tokens=16384, speculate="off") as pool:
            for tool_choice in ("auto", "required"):
                compare(pool, tool_choice, arguments.rounds, arguments.max_tokens)


if __name__ == "__main__":
    main()
