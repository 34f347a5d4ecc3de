"""Ranks that fail on cue. A cue is a file, so that it reaches ranks that have not been started yet."""

import ctypes
import json
import os
import signal
import time
from itertools import count
from pathlib import Path

from shardstep.cluster.launch.ray.actor import RankActor

POISON = 250
"""A token that the tests' prompts have nowhere else."""


class Cues:
    def __init__(self, folder):
        self.folder, self._numbers = Path(folder), count()

    def add(self, rank, moment, fault, repeats=False):
        """Cues fire in the order in which they were added. One that repeats stays until `clear`."""
        draft = self.folder / "draft"
        draft.write_text(json.dumps([rank, moment, fault, repeats]))
        draft.rename(self.folder / f"{next(self._numbers):04}.cue")

    def left(self):
        return sorted(self.folder.glob("*.cue"))

    def clear(self):
        for path in self.left():
            path.unlink()

    def actor_class(self):
        return type("FaultyActor", (_FaultyActor,), {"folder": self.folder})


class _FaultyActor(RankActor):
    def load(self, config, rendezvous):
        self._fire({"load"})
        return super().load(config, rendezvous)

    def run(self):
        launch = self._session.runner.launch

        def faulty_launch(plan):
            self._fire({moment for segment in plan.segments for moment in _moments(segment)})
            return launch(plan)

        self._session.runner.launch = faulty_launch
        return super().run()

    def _fire(self, moments):
        try:
            path = Cues(self.folder).left()[0]
            rank, moment, fault, repeats = json.loads(path.read_text())
        except (IndexError, FileNotFoundError):
            return
        if rank != self._placement.rank or moment not in moments:
            return
        if not repeats:
            path.unlink()
        if fault in ("SIGKILL", "SIGSTOP"):
            os.kill(os.getpid(), getattr(signal, fault))
        elif fault == "diverge":
            self._session.scheduler._digest.update(b"planted")
        elif fault == "out of memory":
            bytearray(1 << 60)
        elif fault == "crash":
            ctypes.CDLL(None).printf(b"NCCL WARN planted with %s\n", os.environ.get("NCCL_ALGO", "").encode())
            print("a user's \x1b[2Jtext\rERROR forged", flush=True)
            ctypes.string_at(0)
        elif fault == "raise":
            raise RuntimeError("planted")
        else:
            time.sleep(fault)


def _moments(segment):
    num_output = segment.start + len(segment.token_ids) - segment.history.num_prompt_tokens
    yield "step"
    if segment.start and num_output < 0:
        yield "prefill"
    if num_output > 5:
        yield "decode" if len(segment.token_ids) == 1 else "replay"
    if segment.history.token_ids[0] == POISON and num_output >= segment.history.token_ids[1]:
        yield "poison"
