"""A Hugging Face hub on loopback, with one repository, and an empty cache for it."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

NAME = "some/model"


class Hub:
    def __init__(self):
        self.commits = {}
        self.status = 200
        """Any other is the answer to everything."""
        self.downloads = []
        """The name and the credentials of each file that was sent."""

    def commit(self, folder=None, **changes):
        """A folder's files, or those of the last commit, with some changed. None removes one."""
        files = {path.name: path.read_bytes() for path in Path(folder).iterdir()} if folder else self.commits[self.head]
        self.head = hashlib.sha1(bytes([len(self.commits)])).hexdigest()
        self.commits[self.head] = {name: content for name, content in (files | changes).items() if content is not None}
        return self.head

    def answer(self, path):
        """The status, the headers and the body."""
        if self.status != 200:
            return self.status, {}, b"{}"
        _, found, rest = path.partition(f"/{NAME}")
        kind, revision, name = [*rest.split("/", 3)[1:], "", "", ""][:3]
        commit = self.head if revision in ("main", "") else revision
        if not found or commit not in self.commits:
            return 404, {"X-Error-Code": "RevisionNotFound" if found else "RepoNotFound"}, b"{}"
        files = self.commits[commit]
        if kind == "tree":
            listed = [] if name else files.items()
            return 200, {}, json.dumps([_describe(name, content) for name, content in listed]).encode()
        if kind != "resolve":
            return 200, {}, json.dumps({"id": NAME, "sha": commit}).encode()
        if name not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b"{}"
        about = _describe(name, files[name])
        return 200, {"ETag": about.get("lfs", about)["oid"], "X-Repo-Commit": commit}, files[name]


def _describe(name, content):
    about = {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
    large = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 134}
    return about | {"lfs": large} if name.endswith((".safetensors", ".bin")) else about


@contextmanager
def serving_hub(cache, monkeypatch):
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            status, headers, self.body = hub.answer(unquote(urlsplit(self.path).path))
            self.send_response(status)
            for name, value in (headers | {"Content-Length": str(len(self.body))}).items():
                self.send_header(name, value)
            self.end_headers()

        def do_GET(self):
            if "/resolve/" in self.path:
                hub.downloads.append((self.path.rpartition("/")[2], self.headers["Authorization"]))
            self.do_HEAD()
            self.wfile.write(self.body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        settings = {"ENDPOINT": url, "HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": False}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = url + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in (settings | {"HF_HUB_DISABLE_TELEMETRY": True}).items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield hub
        finally:
            server.shutdown()
