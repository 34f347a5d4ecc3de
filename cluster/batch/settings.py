"""The columns of a row that are sampling fields, and those that only look like one."""

import logging
from difflib import SequenceMatcher
from functools import lru_cache
from typing import Any

from shardstep.cluster.api.checks import check_sampling
from shardstep.cluster.api.errors import InvalidRequest, brief
from shardstep.cluster.batch.cells import read_value
from shardstep.cluster.batch.formats.records import normalise
from shardstep.engine.core.sampling import SAMPLING_FIELDS, Sampling

logger = logging.getLogger(__name__)

# Other engines' settings: as extra columns they would be ignored, and the results would not be what was asked for.
FOREIGN_FIELDS = (
    *("max_new_tokens", "max_completion_tokens", "max_output_tokens", "min_new_tokens", "num_return_sequences"),
    *("stop_sequences", "stop_strings", "response_format", "guided_json", "guided_regex", "num_beams"),
    *("sampling", "sampling_params", "generation_config", "rep_penalty", "max_gen_len", "best_of"),
)
# These only earn a warning, however much or little they resemble the field.
_SHORTHANDS = {
    "reasoning_tokens": "max_reasoning_tokens",
    "chat_template_kwargs": "template_args",
    "temp": "temperature",
    "max_length": "max_tokens",
    "max_len": "max_tokens",
    "stop_words": "stop",
}
_PERHAPS_MISSPELT, _SURELY_MISSPELT = 0.75, 0.9
_MAX_WARNINGS = 100
_AS_DATA = "--no-row-settings keeps it as data."


class ExtraColumns:
    """Checks the columns that a job keeps as data, and warns once of each that resembles a sampling field."""

    def __init__(self) -> None:
        self._doubted: set[str] = set()

    def check(self, name: str, value: Any) -> None:
        if normalise(name) in FOREIGN_FIELDS:
            raise InvalidRequest(f"{name} is not a sampling field. These are: {', '.join(SAMPLING_FIELDS)}. {_AS_DATA}")
        match, similarity = _nearest_field(name[:256])
        if similarity >= _SURELY_MISSPELT and _would_do(match, read_value(match, value)):
            raise InvalidRequest(
                f"The column {brief(name)} looks like the sampling field {match}. Correct or rename it; {_AS_DATA}"
            )
        if similarity >= _PERHAPS_MISSPELT and name not in self._doubted and len(self._doubted) < _MAX_WARNINGS:
            self._doubted.add(name)
            logger.warning("The column %s is kept as an extra. If you meant %s, correct it.", brief(name), match)


@lru_cache(maxsize=1024)
def _nearest_field(name: str) -> tuple[str, float]:
    if (name := normalise(name)) in _SHORTHANDS:
        return _SHORTHANDS[name], _PERHAPS_MISSPELT
    letters = name[:40].replace("_", "")
    ratios = {known: SequenceMatcher(None, letters, known.replace("_", "")).ratio() for known in SAMPLING_FIELDS}
    return max(ratios.items(), key=lambda pair: pair[1])


def _would_do(name: str, value: Any) -> bool:
    try:
        check_sampling(Sampling(**{name: value}))
    except InvalidRequest:
        return False
    return True
