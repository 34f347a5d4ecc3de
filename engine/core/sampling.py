"""The one declaration of the sampling fields. It lies in the engine so that the ranks can import it too.

The checks, flags, HTTP fields, batch columns and the ranks' `SamplingRule` follow from it. To add a number or a switch,
declare it with `_plain`, add it to proto/v1/generation.proto, and read it from the rule in the sampler. Then
`infra/stubs`, infra/doc_tables.py and tests/test_surface.py write the generated files.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal

MAX_ALTERNATIVES = 20
MAX_CHOICES = 256
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 256
MAX_INT32, MAX_INT64 = 2**31 - 1, 2**63 - 1


def _field(unset: object, description: str, **metadata: float) -> Any:
    """`unset` is what holds if neither the request nor the model states a value. A number needs `ge` and `le`."""
    return field(default=None, metadata={"unset": unset, "description": description, **metadata})


def _plain(unset: float, description: str, **limits: float) -> Any:
    """A field that the driver does not interpret: it reaches the ranks' `SamplingRule` under its own name."""
    return _field(unset, description, is_plain=True, **limits)


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How a request's tokens are chosen, and when it ends.

    An unset field takes what the model's generation config states; else temperature 1, no filters or penalties, and
    output up to the context limit. Values are checked when the request is submitted.
    """

    max_tokens: int | None = _field("up to the context limit", "The most tokens to generate.", ge=1, le=MAX_INT32)
    min_tokens: int | None = _field(
        0, "Before this many tokens, no stop token is sampled and no stop string counts.", ge=0, le=MAX_INT32
    )
    max_reasoning_tokens: int | None = _field(
        None, "After this many tokens of reasoning, the model is made to answer.", ge=0, le=MAX_INT32
    )
    temperature: float | None = _field(1, "Divides the logits. 0, and anything up to 1e-4, is greedy.", ge=0, le=1e6)
    do_sample: bool | None = _field(None, "False is greedy, as in transformers, unless a temperature is given.")
    top_k: int | None = _plain(0, "Sample among this many likeliest tokens. 0 or -1 keeps all.", ge=-1, le=MAX_INT32)
    top_p: float | None = _plain(
        1.0, "Sample among the likeliest tokens that add up to this. 0 keeps only the likeliest.", ge=0, le=1
    )
    min_p: float | None = _plain(0.0, "Leave out tokens less likely than this share of the likeliest.", ge=0, le=1)
    seed: int | None = _field(
        "random", "The same seed gives the same answer. A result has its seed.", ge=-MAX_INT64 - 1, le=MAX_INT64
    )
    n: int | None = _field(1, "How many choices to generate.", ge=1, le=MAX_CHOICES)
    stop: str | Sequence[str] | None = _field(
        None, f"Stop at any of up to {MAX_STOP_STRINGS} strings, each of up to {MAX_STOP_LENGTH} characters."
    )
    stop_token_ids: Sequence[int] | None = _field(None, "Stop at these token ids, besides the model's own EOS ids.")
    ignore_eos: bool | None = _field(False, "Go on past the model's own EOS ids.")
    repetition_penalty: float | None = _plain(
        1.0, "Above 1, makes the tokens of the prompt and of the output less likely.", ge=1e-6, le=1e6
    )
    presence_penalty: float | None = _plain(
        0.0, "Subtracted from the logit of each token that the output has.", ge=-1e6, le=1e6
    )
    frequency_penalty: float | None = _plain(
        0.0, "Subtracted from a token's logit once for each time that the output has it.", ge=-1e6, le=1e6
    )
    logit_bias: Mapping[int, float] | None = _field(
        None, 'Added to logits, by token id, as in {"50256": -100}. Minus infinity bans a token.'
    )
    logprobs: int | None = _field(
        None, "Give each token's logprob, with this many alternatives.", ge=0, le=MAX_ALTERNATIVES
    )
    logprobs_mode: Literal["raw", "processed"] | None = _field(
        "raw", "processed gives the output's logprobs after the penalties, the temperature and the filters."
    )
    prompt_logprobs: int | None = _field(
        None, "Give each prompt token's logprob, with this many alternatives.", ge=0, le=MAX_ALTERNATIVES
    )
    timestamps: bool | None = _field(False, "Give each token's time, in seconds from submission.")
    skip_special_tokens: bool | None = _field(True, "Leave the names of special tokens out of the text.")
    json_schema: Mapping[str, Any] | str | None = _field(None, "The output is compact JSON that fits this schema.")
    regex: str | None = _field(None, "The whole output matches this regular expression.")
    processor_args: Mapping[str, Mapping[str, Any]] | None = _field(
        None, "Which of the pool's logits processors to apply: from each one's name to its keyword arguments."
    )
    cache_salt: str | None = _field(None, "Share cached prefixes only with requests that have the same salt and key.")
    adapter: str | None = _field(None, "The name of one of the pool's LoRA adapters, to answer with.")


SAMPLING_FIELDS = {each.name: each for each in fields(Sampling)}
PLAIN_DEFAULTS = {each.name: each.metadata["unset"] for each in fields(Sampling) if "is_plain" in each.metadata}
