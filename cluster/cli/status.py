"""Watching a server's status."""

import logging
import time
from contextlib import nullcontext

from rich.live import Live
from rich.text import Text

from shardstep.cluster.api.errors import Unavailable
from shardstep.cluster.api.frontend import Frontend
from shardstep.cluster.cli.tables import console, report, show_status

logger = logging.getLogger(__name__)

_REFRESH_SECONDS = 1.0


def watch_status(server: Frontend, as_json: bool) -> None:
    """Show the status every second. A server that has answered once is waited for if it goes away."""
    server.status()
    screen = console()
    is_live = screen.is_terminal and not as_json
    with Live(console=screen, auto_refresh=False) if is_live else nullcontext() as live:
        while True:
            try:
                status = server.status()
                live.update(show_status(status), refresh=True) if live else report(status, show_status, as_json)
            except Unavailable as error:
                live.update(Text(str(error)), refresh=True) if live else logger.warning("%s", error)
            time.sleep(_REFRESH_SECONDS)
