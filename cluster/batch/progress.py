"""How far a job is: a bar on a terminal, and a line now and then in a log."""

import logging
import sys
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from tqdm import tqdm

logger = logging.getLogger(__name__)

_LINE_SECONDS = 10.0


@dataclass
class Totals:
    rows: int
    reused: int = 0
    computed: int = 0
    failed: int = 0
    """This count and the finish reasons include the reused rows."""
    finish_reasons: Counter[str] = field(default_factory=Counter)
    tokens: int = 0
    seconds: float = 0.0

    @property
    def done(self) -> int:
        return self.reused + self.computed

    def add(self, line: dict[str, Any]) -> None:
        """Count the error and the finish reasons of an output line, in our format or in OpenAI's."""
        self.failed += line["error"] is not None
        if "custom_id" in line and line["error"]:
            self.finish_reasons.update(line["error"].get("finish_reasons", ()))
        else:
            choices = line["response"]["body"]["choices"] if "custom_id" in line else line["choices"]
            self.finish_reasons.update(choice["finish_reason"] for choice in choices if choice["finish_reason"])

    def summarise(self, target: str) -> str:
        counts = f"{self.reused:,} reused, {self.computed:,} computed, {self.failed:,} failed"
        rate = self.tokens / self.seconds if self.seconds else 0
        work = f": {self.tokens:,} tokens in {self.seconds:.1f} s, {rate:,.0f} a second" if self.seconds else ""
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in sorted(self.finish_reasons.items()))
        ending = f" Finish reasons: {reasons}." if reasons else ""
        return f"Wrote {self.rows:,} row{'s' * (self.rows != 1)} to {target} ({counts}){work}.{ending}"


class Progress:
    def __init__(self, totals: Totals) -> None:
        self._totals = totals
        self._began = self._last_line = time.monotonic()
        self._bar = tqdm(
            total=totals.rows, initial=totals.done, unit="row", smoothing=0, disable=not sys.stderr.isatty()
        )

    def show(self) -> None:
        totals, now = self._totals, time.monotonic()
        totals.seconds = max(now - self._began, 1e-6)
        token_rate = f"{totals.tokens / totals.seconds:,.0f} tokens/s"
        if not self._bar.disable:
            self._bar.set_postfix_str(token_rate, refresh=False)
            self._bar.update(totals.done - self._bar.n)
        elif now - self._last_line > _LINE_SECONDS:
            self._last_line, rate = now, totals.computed / totals.seconds
            left = tqdm.format_interval((totals.rows - totals.done) / rate) if rate else "an unknown time"
            logger.info(
                "%s", f"{totals.done:,} of {totals.rows:,} rows, {rate:,.1f} rows/s, {token_rate}, {left} left."
            )

    def close(self) -> None:
        self._bar.close()
