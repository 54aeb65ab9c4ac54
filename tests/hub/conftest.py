"""A Hub of our own on this machine, which the real huggingface_hub talks to."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, file_download, hf_hub_url

ROUTES = (
    r"/api/models/(?P<name>[^/]+/[^/]+)(/(?P<kind>revision|tree)/(?P<revision>[^/]+))?/?",
    r"/(?P<name>[^/]+/[^/]+)/(?P<kind>resolve)/(?P<revision>[^/]+)/(?P<file>.+)",
)


def sha1(content):
    return hashlib.sha1(content).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.repositories = {}
        self.gated = set()
        #: A status for every request, or 0 to hang up on each.
        self.failure = None
        self.requests = 0
        self.downloaded = []

    def add(self, name, files, revision="main"):
        """Publish a commit, and return its hash."""
        commit = sha1(repr(files).encode())
        self.repositories.setdefault(name, {}).update(dict.fromkeys([revision, commit], files))
        return commit


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests += 1
        if hub.failure is not None:
            return self.answer(hub.failure) if hub.failure else None
        matches = (re.fullmatch(route, urlsplit(self.path).path) for route in ROUTES)
        asked = next(filter(None, matches))
        if asked["name"] not in hub.repositories:
            return self.answer(401)  # The real one does not say whether it exists.
        files = hub.repositories[asked["name"]].get(unquote(asked["revision"] or "main"))
        if files is None:
            return self.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        commit = sha1(repr(files).encode())
        if asked["kind"] == "tree":
            listing = [
                {"type": "file", "path": name, "size": len(content), "oid": sha1(content)}
                for name, content in files.items()
            ]
            return self.answer(200, json.dumps(listing).encode())
        if asked["kind"] != "resolve":
            siblings = [{"rfilename": name} for name in files]
            info = {"id": asked["name"], "sha": commit, "siblings": siblings}
            return self.answer(200, json.dumps(info).encode())
        if asked["name"] in hub.gated:  # Anyone may list a gated repository.
            return self.answer(401, headers={"X-Error-Code": "GatedRepo"})
        name = unquote(asked["file"])
        if self.command == "GET":
            hub.downloaded.append(name)
        headers = {"X-Repo-Commit": commit, "ETag": f'"{sha1(files[name])}"'}
        return self.answer(200, files[name], headers)

    do_HEAD = do_GET

    def answer(self, status, body=b"", headers=()):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = Hub()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache/hub"),
        "HF_ASSETS_CACHE": str(tmp_path / "cache/assets"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(file_download, name, value, raising=False)  # Release 0.x has copies.
    assert hf_hub_url("a/b", "file").startswith(endpoint), "The tests would reach the real Hub."
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
