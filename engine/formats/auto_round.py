"""AutoRound's own config, which describes tensors in GPTQ's or AWQ's layout."""

import re

from shardstep.engine.formats import awq, gptq
from shardstep.engine.formats.settings import Settings, match_parts
from shardstep.engine.spec.quantization import Quantization, Scheme

_LAYOUTS = {
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}
_WHOLE_NAME = re.compile(r"lm_head|[\w.]+\.\d+\.[\w.]+")


def describe(settings: Settings) -> Quantization:
    # Older releases call it the backend.
    key = "backend" if "backend" in settings and "packing_format" not in settings else "packing_format"
    layout = _LAYOUTS[settings.choose(key, _LAYOUTS, "auto_round:auto_gptq")]
    usual = _describe_scheme(settings, layout)
    named, patterns, skipped_names, skipped = dict[str, Scheme](), [], [], []
    for name, changes in settings.sections("extra_config").items():
        is_skipped = changes.get("bits", int, 0) >= 16
        scheme = None if is_skipped else _describe_scheme(changes.over(settings), layout)
        if not _WHOLE_NAME.fullmatch(name):
            pattern = settings.pattern("extra_config", f".*(?:{name})")
            patterns += [(pattern, scheme)] if scheme else []
            skipped += [] if scheme else [pattern]
        elif scheme:
            named[name] = scheme
        else:
            skipped_names.append(name)
    skipped += match_parts(skipped_names if "lm_head" in named else ["lm_head", *skipped_names])
    return Quantization("auto-round", usual, None, named, tuple(patterns), tuple(skipped))


def _describe_scheme(settings: Settings, layout: str) -> Scheme:
    settings.forbid("rotation_config", "super_bits")
    settings.choose("data_type", ["int", "int_sym", "int_asym"], "int")
    return awq.describe_scheme(settings, layout) if layout == "awq" else gptq.describe_scheme(settings, layout)
