"""Which replica a request goes to, and when it moves to another."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice

from shardstep.cluster.requests.open_request import Key, OpenRequest
from shardstep.cluster.requests.replica_queue import BLOCK_TOKENS, ReplicaQueue
from shardstep.engine.core.messages import Command

# A wholly cached prompt outweighs this many sequences, plus this share of the lightest replica's.
_CACHED_SEQUENCES, _CACHED_SHARE = 4, 0.25


class Router:
    """Each request is in one replica's queue. A queue is open while its group takes every request."""

    def __init__(self, num_replicas: int, send: Callable[[int, Command], object]) -> None:
        self.queues = [ReplicaQueue(partial(send, replica), self._take_ids) for replica in range(num_replicas)]
        self.of_sequence: dict[int, OpenRequest] = {}
        """The choices that have not ended."""
        self.queue_of: dict[Key, ReplicaQueue] = {}
        self._next_id = 0

    def place(self, request: OpenRequest, queue: ReplicaQueue | None = None) -> None:
        """The request gets new sequence ids, so that whatever another replica still says of it is dropped."""
        blocks = _hash_blocks(request.command.token_ids, request.command.owner) if len(self.queues) > 1 else []
        queue = self.queue_of[request.key] = queue or self._choose(blocks)
        request.command = request.command._replace(sequence_id=self._take_ids(request.command.num_choices))
        self.of_sequence.update(dict.fromkeys(request.open_ids, request))
        queue.add(request, blocks)

    def remove(self, request: OpenRequest) -> ReplicaQueue:
        queue = self.queue_of.pop(request.key)
        queue.remove(request)
        for sequence_id in request.sequence_ids:
            self.of_sequence.pop(sequence_id, None)
        return queue

    def evacuate(self) -> None:
        """Empty the queues that are not open. A suspect stays for its trial, lest it bring down every group."""
        if any(queue.isolation.is_open for queue in self.queues):
            for queue in self.queues:
                for request in [] if queue.isolation.is_open else list(queue.requests.values()):
                    if queue.is_stranded or not (request.is_suspect or queue.isolation.is_trying(request)):
                        self.remove(request)
                        self.place(request)

    def level(self, busy: ReplicaQueue) -> None:
        """A replica that has begun all it has takes over some of what waits on a busier one."""
        for queue in self.queues:
            if queue.isolation.is_open and not queue.has_waiting and busy.isolation.is_open and busy.has_backlog:
                spare = (busy.num_sequences - queue.num_sequences) // 2
                for request in reversed(list(islice(busy.newest_waiting(), max(spare, 0)))):
                    if (spare := spare - len(request.sequence_ids)) >= 0:
                        self.remove(request).cancel(request.sequence_ids)
                        self.place(request, queue)

    def _choose(self, blocks: Sequence[int]) -> ReplicaQueue:
        queues = [queue for queue in self.queues if queue.isolation.is_open]
        if not queues:
            return min(self.queues, key=lambda queue: queue.is_stranded)
        worth = (_CACHED_SEQUENCES + _CACHED_SHARE * min(queue.num_sequences for queue in queues)) / max(len(blocks), 1)
        return min(queues, key=lambda queue: queue.num_sequences - worth * queue.count_cached(blocks))

    def _take_ids(self, count: int) -> int:
        self._next_id += count
        return self._next_id - count


def _hash_blocks(token_ids: Sequence[int], owner: str) -> list[int]:
    """Each block's hash covers all before it. A collision costs only a worse choice."""
    chain = hash(owner)
    starts = range(0, len(token_ids) - BLOCK_TOKENS + 1, BLOCK_TOKENS)
    return [chain := hash((chain, *token_ids[start : start + BLOCK_TOKENS])) for start in starts]
