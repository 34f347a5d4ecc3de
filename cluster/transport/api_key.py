"""The form of an API key, which the client and the servers both check."""

import re

from shardstep.cluster.api.errors import InvalidOption

KEY_VARIABLE = "SHARDSTEP_API_KEY"
_KEY = re.compile(r"""((?![,"'])[!-~]){1,1024}""")


def check_key(key: str, name: str) -> str:
    """The error calls the key by `name`, and never quotes it."""
    if not _KEY.fullmatch(key):
        raise InvalidOption(
            f"{name} must be a bare key of at most 1,024 printable ASCII characters, with no space, comma or quote."
        )
    return key
