"""The PEM files of one end of a TLS connection."""

import os
import ssl
from dataclasses import dataclass
from pathlib import Path

from shardstep.cluster.api.errors import InvalidOption, describe

File = str | os.PathLike[str]


@dataclass(frozen=True)
class Tls:
    cert: str | None = None
    key: str | None = None
    ca: str | None = None
    """The authority that must have signed the other end's certificate."""

    @classmethod
    def checked(cls, cert: File | None, key: File | None, ca: File | None) -> "Tls":
        """Loads the files to name a bad one. gRPC would say only that it cannot listen or connect."""
        files = cls(*(None if path is None else os.fspath(path) for path in (cert, key, ca)))
        if (cert is None) != (key is None):
            raise InvalidOption("A TLS certificate and its key must be given together.")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            if files.cert is not None:
                context.load_cert_chain(files.cert, files.key, password=_refuse_password)
        except OSError as error:
            raise InvalidOption(
                f"Cannot use {cert} and {key} as a certificate and its key, in PEM: {describe(error)}"
            ) from None
        try:
            if files.ca is not None:
                context.load_verify_locations(files.ca)
        except OSError as error:
            raise InvalidOption(f"Cannot use {ca} as an authority's certificate, in PEM: {describe(error)}") from None
        return files


def read_pem(path: str | None) -> bytes | None:
    return None if path is None else Path(path).read_bytes()


def _refuse_password() -> bytes:
    raise InvalidOption("The TLS key is encrypted. Give one without a password.")
