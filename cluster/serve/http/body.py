"""Reading a request's body, within limits of size and time."""

import asyncio
from collections.abc import Callable

from starlette.requests import Request

from shardstep.cluster.api.sizes import MAX_REQUEST_BYTES
from shardstep.cluster.serve.common.connection_limits import UPLOAD_SECONDS
from shardstep.cluster.serve.http.errors import TooLarge, TooSlow

_UPLOAD_STEP_BYTES = 1 << 16
_WHOLE_UPLOAD_SECONDS = 120


async def read_body(request: Request, hold: Callable[[int], None]) -> bytearray:
    """`hold` is told the body's size as it grows, and may refuse it."""
    _check_size(int(request.headers.get("content-length", 0)))
    body, num_counted, clock = bytearray(), 0, asyncio.get_running_loop().time
    latest = clock() + _WHOLE_UPLOAD_SECONDS
    try:
        async with asyncio.timeout(UPLOAD_SECONDS) as limit:
            async for piece in request.stream():
                _check_size(len(body) + len(piece))
                hold(len(body) + len(piece))
                body.extend(piece)
                if len(body) >= num_counted + _UPLOAD_STEP_BYTES:
                    num_counted = len(body)
                    limit.reschedule(min(clock() + UPLOAD_SECONDS, latest))
    except TimeoutError:
        raise TooSlow(
            f"The body is arriving too slowly: {len(body):,} bytes have come. Each {_UPLOAD_STEP_BYTES:,} bytes must "
            f"come within {UPLOAD_SECONDS:g} s, and all within {_WHOLE_UPLOAD_SECONDS} s."
        ) from None
    return body


def _check_size(num_bytes: int) -> None:
    if num_bytes > MAX_REQUEST_BYTES:
        raise TooLarge(f"The body is over the limit of {MAX_REQUEST_BYTES:,} bytes.")
