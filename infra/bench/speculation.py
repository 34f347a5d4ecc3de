"""Tokens a second after the first, with and without speculation, on answers that end by themselves.

The pools are open together and take turns at each prompt, so that all meet the same moments of a shared machine. The
file is JSON Lines with `question` and `answer`, as GSM8K is.
"""

import argparse
import json
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from shardstep import Pool, Sampling

_EDIT = "Repeat this text exactly, but write every number in square brackets. Give only the text.\n\n{}"


def ask(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def compare(title: str, pools: dict[str, Pool], prompts: list[str], sampling: Sampling) -> None:
    totals = {name: Counter[str]() for name in pools}
    for prompt in prompts:
        results = {name: pool.submit(ask(prompt), sampling).result() for name, pool in pools.items()}
        for name, result in results.items():
            assert result.choices == results["off"].choices, "Speculation has changed an answer."
            seconds = result.timings.total - (result.timings.first_token or 0)
            totals[name].update(vars(result.usage), seconds=seconds, after_first=result.usage.completion_tokens - 1)
    rates = {name: own["after_first"] / own["seconds"] for name, own in totals.items()}
    for name, own in totals.items():
        print(
            f"{title}, {name}: {rates[name]:.1f} tokens a second, {rates[name] / rates['off']:.2f} times; "
            f"{own['accepted_tokens']} of {own['drafted_tokens']} drafts accepted in {own['completion_tokens']} tokens",
            flush=True,
        )


def compare_crowds(pools: dict[str, Pool], prompts: list[str], sampling: Sampling, turns: int) -> None:
    seconds = Counter[str]()
    for turn in range(turns):
        for name in sorted(pools, reverse=turn % 2 == 1):
            pools[name].reset_prefix_cache()
            began = time.perf_counter()
            pools[name].generate(list(map(ask, prompts)), sampling)
            seconds.update({name: time.perf_counter() - began})
    for name in pools:
        print(f"{len(prompts)} chats at once, {name}: {seconds['off'] / seconds[name]:.3f} times", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="Empty for none.")
    parser.add_argument("--quantize")
    parser.add_argument("--prompts", type=int, default=6)
    parser.add_argument("--max-tokens", type=int, default=200)
    parser.add_argument("--temperatures", type=float, nargs="*", default=[0, 0.7])
    parser.add_argument("--crowd-turns", type=int, default=0, help="How often to run 64 chats at once.")
    args = parser.parse_args()
    rows = list(map(json.loads, args.questions.read_text(encoding="utf-8-sig").splitlines()))
    questions = [row["question"] for row in rows]
    texts = [_EDIT.format(" ".join(questions[at : at + 2])) for at in range(100, 100 + args.prompts, 3)]
    settings = {"off": {"speculate": "off"}, "default": {}}
    settings |= {"draft model": {"draft_model": args.draft_model}} if args.draft_model else {}
    with ExitStack() as stack:
        common = {"quantize": args.quantize, "cache_tokens": 16384}
        pools = {name: stack.enter_context(Pool(args.model, **common, **own)) for name, own in settings.items()}
        for temperature in args.temperatures:
            sampling = Sampling(temperature=temperature, seed=1, max_tokens=args.max_tokens)
            compare(f"questions at {temperature:g}", pools, questions[: args.prompts], sampling)
            compare(f"edits at {temperature:g}", pools, texts, sampling)
        if args.crowd_turns:
            compare_crowds(pools, questions[:64], Sampling(temperature=0, max_tokens=args.max_tokens), args.crowd_turns)


if __name__ == "__main__":
    main()
