"""A server's API keys: loading them, and finding which one a call carries."""

import hmac
import os
import re
from collections.abc import Iterable
from hashlib import sha256
from pathlib import Path

from shardstep.cluster.api.errors import Forbidden, InvalidOption, KeyRefused
from shardstep.cluster.api.options import read_text
from shardstep.cluster.transport.api_key import KEY_VARIABLE, check_key

KEYS_VARIABLE = "SHARDSTEP_API_KEYS"
_MIN_KEY_LENGTH = 16
_HOW_TO_SEND = "Send it as `authorization: Bearer KEY` or as `x-api-key: KEY`."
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
    """Without any API key, every caller is let in, and all are one owner. An admin key serves as an API key too."""

    def __init__(self, keys: Iterable[str] = (), admin_keys: Iterable[str] = ()) -> None:
        self._digests, self._admin_digests = (sorted(set(map(_digest, each))) for each in (keys, admin_keys))
        if {*self._digests} & {*self._admin_digests}:
            raise InvalidOption(
                f"An admin key is also an API key, in --api-keys-file, {KEYS_VARIABLE} or {KEY_VARIABLE}. Whoever has "
                "that key could change the weights, so give the admin a key of its own."
            )

    def __bool__(self) -> bool:
        return bool(self._digests)

    def __len__(self) -> int:
        """How many owners share the server. An admin counts, so that others cannot take all its connections."""
        return (len(self._digests) or 1) + len(self._admin_digests)

    @classmethod
    def load(cls, path: Path | None, admin_path: Path | None = None) -> "Keys":
        """Reads the file, which has a key a line, and both variables. A source that is given must have a key."""
        sources = {} if path is None else _read_file(path, "API keys file")
        if KEYS_VARIABLE in os.environ:
            sources[KEYS_VARIABLE] = re.split("[,\n]", os.environ[KEYS_VARIABLE])
        if os.environ.get(KEY_VARIABLE):  # It is meant for clients, but ignoring it could leave a server unprotected.
            sources[KEY_VARIABLE] = [os.environ[KEY_VARIABLE]]
        admin_sources = {} if admin_path is None else _read_file(admin_path, "admin keys file")
        return cls(_list_keys(sources), _list_keys(admin_sources))

    def owner_of(self, authorization: str | None, api_key: str | None = None) -> str:
        if not self._digests:
            return ""
        if (number := _find([*self._digests, *self._admin_digests], authorization, api_key)) is None:
            raise KeyRefused(f"The API key is missing or wrong. {_HOW_TO_SEND}")
        return f"key {number}"

    def admin_of(self, authorization: str | None, api_key: str | None = None) -> str:
        """Like `owner_of`, for a call that changes the pool."""
        self.owner_of(authorization, api_key)  # A stranger learns nothing of the admin keys.
        if not self._admin_digests:
            raise Forbidden("Calls that change the pool are off. Start the server with --admin-keys-file.")
        if (number := _find(self._admin_digests, authorization, api_key)) is not None:
            return f"admin {number}"
        if self._digests:
            raise Forbidden("This call changes the pool, so it needs a key from --admin-keys-file.")
        raise KeyRefused(f"The admin key is missing or wrong. {_HOW_TO_SEND}")


def _find(digests: list[bytes], authorization: str | None, api_key: str | None) -> int | None:
    """Compares digests of one length with those of all keys, so the time taken reveals nothing about a key."""
    scheme, _, key = (authorization or "").strip().partition(" ")
    matches = [
        number
        for offered in (_digest(key.strip() if scheme.lower() == "bearer" else ""), _digest(api_key or ""))
        for number, digest in enumerate(digests)
        if hmac.compare_digest(digest, offered)
    ]
    return matches[0] if matches else None


def _read_file(path: Path, kind: str) -> dict[str, list[str]]:
    return {str(path): ["" if line.lstrip().startswith("#") else line for line in read_text(path, kind).splitlines()]}


def _list_keys(sources: dict[str, list[str]]) -> list[str]:
    keys = []
    for source, entries in sources.items():
        numbered = [(number, entry.strip()) for number, entry in enumerate(entries, 1) if entry.strip()]
        if not numbered:
            raise InvalidOption(f"{source} has no API key.")
        unit = "Entry" if source in (KEY_VARIABLE, KEYS_VARIABLE) else "Line"
        keys += [_check_server_key(entry, f"{unit} {number} of {source}") for number, entry in numbered]
    return keys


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
