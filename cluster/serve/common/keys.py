"""A server's API keys: loading them, and finding which one a call carries."""

import hmac
import os
import re
from collections.abc import Iterable
from hashlib import sha256
from pathlib import Path

from shardstep.cluster.api.errors import InvalidOption, KeyRefused
from shardstep.cluster.api.options import read_text
from shardstep.cluster.transport.api_key import KEY_VARIABLE, check_key

KEYS_VARIABLE = "SHARDSTEP_API_KEYS"
_MIN_KEY_LENGTH = 16
_NOT_KEYS = {
    # An = at the end is base64's padding.
    r"[a-z_][\w.-]*=+[^=].*|[a-z_.-]+[:|].+|.*;.*": "looks like a name with a value, or like a row of a table",
    r"[\W_]+|\[.*]|<.*>|\$\{.*}|\$[a-z_]+|\D*:|\D*(api.?(key|token)|_key|_token|_secret|keys|tokens)(.here)?\W*": (
        "looks like a heading or a placeholder"
    ),
    f".{{,{_MIN_KEY_LENGTH - 1}}}": f"has fewer than {_MIN_KEY_LENGTH} characters, so it could be guessed",
}
"""Other lines that files of keys often hold, each with the reason why it is refused as a key."""


class Keys:
    """Without any key, every caller is let in, and all are one owner."""

    def __init__(self, keys: Iterable[str] = ()) -> None:
        self._digests = sorted({_digest(key) for key in keys})

    def __len__(self) -> int:
        return len(self._digests)

    @classmethod
    def load(cls, path: Path | None) -> "Keys":
        """Reads the file, which has a key a line, and both variables. A source that is given must have a key."""
        sources = {}
        if path is not None:
            lines = read_text(path, "API keys file").splitlines()
            sources[str(path)] = ["" if line.lstrip().startswith("#") else line for line in lines]
        if KEYS_VARIABLE in os.environ:
            sources[KEYS_VARIABLE] = re.split("[,\n]", os.environ[KEYS_VARIABLE])
        if os.environ.get(KEY_VARIABLE):  # It is meant for clients, but ignoring it could leave a server unprotected.
            sources[KEY_VARIABLE] = [os.environ[KEY_VARIABLE]]
        keys = []
        for source, entries in sources.items():
            numbered = [(number, entry.strip()) for number, entry in enumerate(entries, 1) if entry.strip()]
            if not numbered:
                raise InvalidOption(f"{source} has no API key.")
            unit = "Entry" if source in (KEY_VARIABLE, KEYS_VARIABLE) else "Line"
            keys += [_check_server_key(entry, f"{unit} {number} of {source}") for number, entry in numbered]
        return cls(keys)

    def owner_of(self, authorization: str | None, api_key: str | None = None) -> str:
        """Compares digests of one length with those of all keys, so the time taken reveals nothing about a key."""
        if not self._digests:
            return ""
        scheme, _, key = (authorization or "").strip().partition(" ")
        matches = [
            number
            for offered in (_digest(key.strip() if scheme.lower() == "bearer" else ""), _digest(api_key or ""))
            for number, digest in enumerate(self._digests)
            if hmac.compare_digest(digest, offered)
        ]
        if not matches:
            raise KeyRefused(
                "The API key is missing or wrong. Send it as `authorization: Bearer KEY` or as `x-api-key: KEY`."
            )
        return f"key {matches[0]}"


def _check_server_key(key: str, name: str) -> str:
    check_key(key, name)
    for pattern, fault in _NOT_KEYS.items():
        if re.fullmatch(pattern, key, re.IGNORECASE):
            raise InvalidOption(
                f"{name} {fault}. Give only bare keys, such as `openssl rand -hex 24` makes. "
                "In a file, a line that begins with # is a comment."
            )
    return key


def _digest(key: str) -> bytes:
    return sha256(key.encode(errors="replace")).digest()
