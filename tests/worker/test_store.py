from contextlib import closing

import pytest

from shardstep.engine.errors import GroupBroken
from shardstep.worker.link import listen
from shardstep.worker.store import StoreClient, serve_store


def test_only_members_read_or_write_the_store():
    listener = listen("127.0.0.1")
    address = listener.getsockname()
    serve_store(listener, b"right", 2, 30)
    with closing(StoreClient(*address, b"right")) as first:
        first.set("address", b"ours")
        for attempt in (lambda store: store.get("address"), lambda store: store.set("address", b"theirs")):
            with closing(StoreClient(*address, b"wrong")) as stranger, pytest.raises(GroupBroken):
                attempt(stranger)
        with closing(StoreClient(*address, b"right")) as second:
            assert second.get("address") == b"ours"
