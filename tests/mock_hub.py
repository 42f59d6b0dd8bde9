"""A Hugging Face hub on loopback with one repository, owner/model, for the real hub client to call."""

import hashlib
import json
import re
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants, file_download, hf_api
from huggingface_hub.utils import _http

from workbench.sources import hub

ROUTE = re.compile(
    r"(/api/models)?/owner/model(/(?P<action>revision|tree|resolve)/(?P<revision>[^/]+)(/(?P<file>.*))?)?"
)


class MockHub(ThreadingHTTPServer):
    """`on_request(path)` runs before each response; it may return "disconnect" or an HTTP status code."""

    def __init__(self, cache_directory):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.cache_directory = cache_directory
        self.commits, self.refs = {}, {}
        self.on_request = lambda path: None

    def commit(self, files):
        """Move main to a new commit of `files` (bytes by relative path), and return its hash."""
        commit_hash = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit_hash] = files
        self.refs["main"] = commit_hash
        return commit_hash

    def list_cached_files(self):
        return {
            path.relative_to(snapshot).as_posix()
            for snapshot in self.cache_directory.glob("*/snapshots/*")
            for path in snapshot.rglob("*")
            if path.is_file()
        }


class RequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        if failure := self.server.on_request(path):
            return None if failure == "disconnect" else self.send_body(failure)
        if not (route := ROUTE.fullmatch(path)):
            return self.send_body(404, headers={"X-Error-Code": "RepoNotFound"})
        revision = unquote(route["revision"] or "main")
        commit_hash = self.server.refs.get(revision, revision)
        if (files := self.server.commits.get(commit_hash)) is None:
            return self.send_body(404, headers={"X-Error-Code": "RevisionNotFound"})
        hashes = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        name, headers = unquote(route["file"] or ""), {"X-Repo-Commit": commit_hash}
        if route["action"] == "resolve" and name in files:
            return self.send_body(200, files[name], headers | {"ETag": f'"{hashes[name]}"'})
        if route["action"] == "resolve" or name:
            return self.send_body(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        if route["action"] == "tree":
            body = [
                {"type": "file", "path": name, "size": len(files[name]), "oid": hashes[name]}
                for name in files
            ]
        else:
            body = {
                "id": "owner/model",
                "sha": commit_hash,
                "siblings": [{"rfilename": name} for name in files],
            }
        return self.send_body(200, json.dumps(body).encode())

    do_HEAD = do_GET

    def send_body(self, status_code, body=b"", headers=None):
        self.send_response(status_code)
        for name, value in ((headers or {}) | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serve_mock_hub(cache_directory, monkeypatch):
    """Point the hub client at a new `MockHub` and an empty cache, with no delay between retries."""
    with MockHub(cache_directory) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache_directory),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_ETAG_TIMEOUT": 10,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
        time_without_sleep = SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None})
        for module in (hub, file_download, _http):
            monkeypatch.setattr(module, "time", time_without_sleep)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
