"""A rank whose node does not have the driver's files, with a hub on loopback."""

import hashlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants

from shardstep.cluster.placement.weights import HubModel, find_on_node, moved
from shardstep.engine.errors import EngineError
from shardstep.worker.config import GroupConfig

COMMIT = "c0ffee" * 6 + "c0de"
FILES = {"config.json": b"{}", "model.safetensors": b"weights", "pytorch_model.bin": b"not wanted"}
HUB = HubModel("some/model", COMMIT, ("*config.json", "model.safetensors"), "the-token")
ON_DRIVER = ("/on/the/driver/model.safetensors",)


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    """The path and the credentials of each file that the hub has sent."""
    sent = []

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            listing = [
                {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
                for name, content in FILES.items()
            ]
            about = listing if "/tree/" in self.path else {"id": HUB.name, "sha": COMMIT}
            self.body = FILES.get(self.path.rpartition("/")[2], json.dumps(about).encode())
            self.send_response(200)
            self.send_header("ETag", hashlib.sha1(self.body).hexdigest())
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("Content-Length", str(len(self.body)))
            self.end_headers()

        def do_GET(self):
            if "/resolve/" in self.path:
                sent.append((self.path, self.headers["Authorization"]))
            self.do_HEAD()
            self.wfile.write(self.body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        settings = {"ENDPOINT": url, "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": False}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = url + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in (settings | {"HF_HUB_DISABLE_TELEMETRY": True}).items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield sent
        server.shutdown()


def test_the_ranks_of_a_node_fetch_the_drivers_commit_once(downloads):
    with ThreadPoolExecutor(3) as ranks:
        (folder,) = set(ranks.map(find_on_node, [ON_DRIVER] * 3, [HUB] * 3))
    assert sorted(downloads) == [
        (f"/some/model/resolve/{COMMIT}/{name}", "Bearer the-token") for name in ("config.json", "model.safetensors")
    ]
    config = GroupConfig(None, ON_DRIVER, "float32", 1, "auto", None, None, None)
    assert [Path(path).read_bytes() for path in moved(config, folder).weight_paths] == [b"weights"]


def test_a_node_that_has_the_drivers_files_fetches_nothing(downloads):
    assert find_on_node((__file__,), HUB) is None and not downloads


def test_a_folder_that_a_node_lacks_is_named():
    with pytest.raises(EngineError, match=r"/on/the/driver/model\.safetensors.*same path on every node"):
        find_on_node(ON_DRIVER, None)
