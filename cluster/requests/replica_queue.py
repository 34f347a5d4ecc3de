"""The driver's view of one replica: the requests that it has, and the prefixes that it probably has cached."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile

from shardstep.cluster.requests.crash_isolation import CrashIsolation
from shardstep.cluster.requests.open_request import Key, OpenRequest
from shardstep.engine.core.messages import Cancel, Command, Load

BLOCK_TOKENS = 16
_MAX_BLOCKS = 1 << 16
_STUCK_REPORTS = 8  # A request that was merely on its way has begun by then.


class ReplicaQueue:
    def __init__(self, send: Callable[[Command], object], take_ids: Callable[[int], int]) -> None:
        self.send = send
        self.requests: dict[Key, OpenRequest] = {}
        self.isolation = CrashIsolation(send, self.requests.values(), take_ids)
        self.num_sequences = 0
        self.load = Load()
        self.is_stranded = True
        """Whether no group is in sight, so that not even a suspect should wait for one."""
        self._earlier_load = Load()
        self._num_reports = 0
        self._waiting: dict[Key, int] = {}  # The number of reports when each came.
        self._blocks: OrderedDict[int, None] = OrderedDict()
        self._max_blocks = 0

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    @property
    def has_backlog(self) -> bool:
        return self._num_reports - next(iter(self._waiting.values()), self._num_reports) >= _STUCK_REPORTS

    def newest_waiting(self) -> Iterable[OpenRequest]:
        return (self.requests[key] for key in reversed(self._waiting))

    def add(self, request: OpenRequest, blocks: Sequence[int]) -> None:
        self.requests[request.key] = request
        self._waiting[request.key] = self._num_reports
        self.num_sequences += len(request.sequence_ids)
        for block in reversed(blocks):  # A prefix must outlast what follows it.
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) > self._max_blocks:
            self._blocks.popitem(last=False)
        self.isolation.admit(request)

    def remove(self, request: OpenRequest) -> None:
        del self.requests[request.key]
        self._waiting.pop(request.key, None)
        self.num_sequences -= len(request.sequence_ids)

    def cancel(self, sequence_ids: Iterable[int]) -> None:
        for sequence_id in sequence_ids:
            self.send(Cancel(sequence_id))

    def count_cached(self, blocks: Sequence[int]) -> int:
        return sum(1 for _ in takewhile(self._blocks.__contains__, blocks))

    def note_start(self, request: OpenRequest) -> None:
        self._waiting.pop(request.key, None)

    def note_load(self, load: Load) -> None:
        earlier = self._earlier_load
        self.load = load._replace(preemptions=earlier.preemptions + load.preemptions, swaps=earlier.swaps + load.swaps)
        self._num_reports += 1

    def note_group(self, cache_tokens: int) -> None:
        self.is_stranded = False
        self._max_blocks = min(cache_tokens // BLOCK_TOKENS, _MAX_BLOCKS)

    def note_loss(self) -> None:
        self.load = self._earlier_load = self.load._replace(running=0, pages_in_use=0)
        self._blocks.clear()
