"""A Hugging Face hub on loopback, which serves local folders and notes each request.

It takes uploads as huggingface_hub 1.3 and 2.8 send them with Xet off: see `create_repo` and
`create_commit` in its hf_api.py, _commit_api.py and lfs.py.
"""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import yaml

WRITER, READER = "hf_writer", "hf_reader"
"""The tokens of the user "me"."""


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.main, self.gated, self.requests = {}, {}, set(), []
        self.is_down = False
        self.private, self.large_files, self.received = set(), {}, []

    def push(self, repository, folder, commit=None):
        """Makes the folder's files the repository's main branch, and returns the commit."""
        files = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
        return self.commit(repository, files, commit)

    def commit(self, repository, files, commit=None):
        commit = commit or f"{len(self.commits) + 1:040x}"
        self.commits[commit], self.main[repository] = files, commit
        return commit

    def files(self, repository):
        return self.commits[self.main[repository]]


def card_data(text):
    _, has_header, rest = text.partition("---\n")
    return yaml.safe_load(rest.partition("\n---\n")[0]) if has_header else None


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
        if self._token not in (None, WRITER, READER):
            refusal = {"X-Error-Message": "Invalid credentials in Authorization header"}
            return self._answer(401, refusal)
        if repository not in hub.main or (repository in hub.private and not self._token):
            return self._answer(404, {"X-Error-Code": "RepoNotFound"})
        commit = hub.main[repository] if revision == "main" else revision
        files = hub.commits[commit]
        if is_listing:
            listing = {"id": repository, "sha": commit, "private": repository in hub.private}
            listing["cardData"] = card_data(files.get("README.md", b"").decode())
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

    def do_PUT(self):
        self.server.large_files[self.path.rpartition("/")[2]] = self._body()
        self._answer(200)

    def do_POST(self):
        hub, body, words = self.server, self._body(), self.path.partition("?")[0].split("/")[1:]
        if words == ["api", "validate-yaml"]:
            is_valid = card_data(json.loads(body)["content"]).get("license", "mit") == "mit"
            errors = [] if is_valid else [{"message": '"license" must be one of [mit]'}]
            return self._json({"errors": errors, "warnings": []}, 200 if is_valid else 400)
        if words == ["api", "repos", "create"]:
            asked = json.loads(body)
            owner, name = asked["organization"], asked["name"]
        else:
            owner, name = words[2:4] if words[0] == "api" else words[:2]
        if (owner, self._token) != ("me", WRITER):
            return self._json({"error": "You don't have the rights"}, 403)
        repository, url = f"{owner}/{name}", f"{hub.url}/{owner}/{name}"
        if words[-1] == "create":
            if repository in hub.main:
                return self._json({"error": "You already created this repo", "url": url}, 409)
            hub.commit(repository, {".gitattributes": b""})
            if asked.get("private") or asked.get("visibility") == "private":
                hub.private.add(repository)
            return self._json({"url": url})
        if words[-1] == "batch":
            objects = json.loads(body)["objects"]
            for each in objects:
                each["actions"] = {"upload": {"href": f"{hub.url}/large/{each['oid']}"}}
            return self._json({"transfer": "basic", "objects": objects})
        if words[4] == "preupload":
            files = json.loads(body)["files"]
            for file in files:
                is_large = file["path"].endswith(".safetensors")
                file |= {"uploadMode": "lfs" if is_large else "regular", "shouldIgnore": False}
            return self._json({"files": files})
        header, *changes = map(json.loads, body.splitlines())
        if header["value"].get("parentCommit", hub.main[repository]) != hub.main[repository]:
            return self._json({"error": "A commit has happened since"}, 412)
        files = dict(hub.files(repository))
        for kind, change in ((each["key"], each["value"]) for each in changes):
            if kind == "file":
                files[change["path"]] = base64.b64decode(change["content"])
            elif kind == "lfsFile":
                files[change["path"]] = hub.large_files[change["oid"]]
            else:
                del files[change["path"]]
        commit = hub.commit(repository, files)
        return self._json({"commitUrl": f"{url}/commit/{commit}", "commitOid": commit})

    @property
    def _token(self):
        return self.headers.get("Authorization", "").removeprefix("Bearer ") or None

    def _body(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.received.append(f"{self.path}\n{self.headers}".encode() + body)
        return body

    def _json(self, value, status=200):
        self._answer(status, {"Content-Type": "application/json"}, json.dumps(value).encode())

    def log_message(self, *_): ...

    def _answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)


@contextmanager
def serving_hub(monkeypatch, cache, token=None):
    """Points the hub's client at a new Hub, with an empty cache and none of the user's tokens."""
    from huggingface_hub import constants

    with Hub() as hub:
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", token is None)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(Path(cache, "no-token")))
        monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
        monkeypatch.setenv("HF_TOKEN", token or "")
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
