"""The workloads, as token ids, so that every engine does the same work.

Both files are JSON Lines with `question` and `answer`, as GSM8K is. Decoding is greedy and ignores end-of-sequence, so
each request yields exactly `max_tokens` tokens.
"""

import json
import random
from itertools import accumulate
from pathlib import Path
from typing import Any

NAMES = ("single", "chat", "fewshot")
"""Those that measure output tokens a second."""
LONG_TOKENS = 4096
_NUM_QUESTIONS, _NUM_EXAMPLES = 169, 5

Requests = list[dict[str, Any]]


def build_workloads(model: str, questions: Path, examples: Path, first_row: int = 0) -> dict[str, Requests]:
    from transformers import AutoTokenizer

    rows, tokenizer = _read(questions, first_row, _NUM_QUESTIONS), AutoTokenizer.from_pretrained(model)
    shots = [
        {"role": role, "content": row[field]}
        for row in _read(examples, 0, _NUM_EXAMPLES)
        for role, field in (("user", "question"), ("assistant", "answer"))
    ]

    def request(row: dict[str, str], max_tokens: int, history: list[dict[str, str]]) -> dict[str, Any]:
        chat = [*history, {"role": "user", "content": row["question"]}]
        if tokenizer.chat_template:
            text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        else:
            text = "".join(message["content"] + "\n" for message in chat)
        return {"prompt": tokenizer.encode(text, add_special_tokens=False), "max_tokens": max_tokens}

    def chats(chosen: list[dict[str, str]]) -> Requests:
        return [request(row, len(tokenizer.encode(row["answer"])), []) for row in chosen]

    answers = tokenizer.encode("\n\n".join(row["answer"] for row in rows), verbose=False)
    return {
        "warmup": [request(row, 8, []) for row in rows[97:105]],
        "single": [request(rows[96], 256, [])],
        "chat": chats(rows[:64]),
        "fewshot": [request(row, 32, shots) for row in rows[64:96]],
        "long": [{"prompt": answers[:LONG_TOKENS], "max_tokens": 1}],
        "poisson": chats(rows[105:]),
    }


def with_arrivals(requests: Requests, tokens_per_second: float) -> Requests:
    """Each gets the second `at` which it is due. The gaps are exponential, scaled so that the rate is just that."""
    generator = random.Random(0)
    times = list(accumulate(generator.expovariate(1) for _ in requests))
    scale = sum(request["max_tokens"] for request in requests) / tokens_per_second / times[-1]
    return [request | {"at": (time - times[0]) * scale} for request, time in zip(requests, times, strict=True)]


def _read(path: Path, first: int, count: int) -> list[dict[str, str]]:
    lines = [line for line in path.read_text(encoding="utf-8-sig").split("\n") if line.strip()][first : first + count]
    if len(lines) < count:
        raise SystemExit(f"{path} needs {first + count} rows.")
    return [json.loads(line) for line in lines]
