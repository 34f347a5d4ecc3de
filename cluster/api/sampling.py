"""How a request's tokens are chosen, and when it ends."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """An unset field takes what the model's generation config states; else temperature 1, no filters or penalties, and
    output up to the context limit. Values are checked when the request is submitted.
    """

    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    """0 is greedy."""
    do_sample: bool | None = None
    """As in transformers: False is greedy. A `temperature` beside it takes precedence."""
    top_k: int | None = None
    """0 or -1 keeps all tokens."""
    top_p: float | None = None
    """0 keeps only the likeliest token."""
    min_p: float | None = None
    seed: int | None = None
    n: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    """Besides the model's own EOS ids."""
    ignore_eos: bool | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    logprobs: int | None = None
    """How many alternatives to give with each token; 0 gives only the token's own logprob."""
    prompt_logprobs: int | None = None
    timestamps: bool | None = None
    json_schema: Mapping[str, Any] | str | None = None
    """The output is compact JSON that fits it. As a dict, or as JSON text."""
    regex: str | None = None
    """The whole output matches it."""
    processor_args: Mapping[str, Mapping[str, Any]] | None = None
    """Which of the pool's logits processors to apply, by name, each with its keyword arguments."""
