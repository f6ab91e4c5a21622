"""A Hugging Face hub on loopback, which serves local folders and notes each request."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.main, self.gated, self.requests = {}, {}, set(), []
        self.is_down = False

    def push(self, repository, folder, commit=None):
        """Makes the folder's files the repository's main branch, and returns the commit."""
        commit = commit or f"{len(self.commits) + 1:040x}"
        self.commits[commit] = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
        self.main[repository] = commit
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, words = self.server, self.path.partition("?")[0].split("/")[1:]
        if words[0] == "api" and words[1] != "models":
            return self._answer(404)
        hub.requests.append(self.path)
        if hub.is_down:
            return None
        is_listing = words[0] == "api"
        owner, name, *rest = words[2:] if is_listing else words
        repository, revision = f"{owner}/{name}", rest[1] if rest else "main"
        if repository not in hub.main:
            return self._answer(404, {"X-Error-Code": "RepoNotFound"})
        commit = hub.main[repository] if revision == "main" else revision
        files = hub.commits[commit]
        if is_listing:
            listing = {"id": repository, "sha": commit}
            listing["siblings"] = [{"rfilename": file} for file in files]
            return self._answer(200, body=json.dumps(listing).encode())
        if repository in hub.gated:
            return self._answer(401, {"X-Error-Code": "GatedRepo"})
        if (body := files.get("/".join(rest[2:]))) is None:
            return self._answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        etag = hashlib.sha256(body).hexdigest()
        return self._answer(200, {"X-Repo-Commit": commit, "ETag": f'"{etag}"'}, body)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_): ...

    def _answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")


@contextmanager
def serving_hub(monkeypatch, cache):
    """Points the hub's client at a new Hub, with an empty cache."""
    from huggingface_hub import constants

    with Hub() as hub:
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
