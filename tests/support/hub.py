"""A mirror of the hub on loopback, which serves files by name and lists none unless told to."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # Each (model, commit) has its files' bytes by name.
        self.branches = {}
        self.requests = []  # Each is (method, revision, file).
        self.absent = "hub"  # The hub explains its 404s in headers. A mirror gives a bare status.
        self.broken = {}  # The status that a file gets in place of its content.
        self.serves_commits = True  # A mirror that copies branches answers only to their names.
        self.lists_files = False
        self.after_download = lambda: None

    def push(self, model, folder, branch="main"):
        paths = sorted(filter(Path.is_file, folder.rglob("*")))
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        commit = hashlib.sha1(repr((model, files)).encode()).hexdigest()
        self.commits[model, commit] = files
        self.branches[model, branch] = commit
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        model, is_file, rest = self.path[1:].partition("/resolve/")
        if hub.lists_files and "/tree/" in self.path:
            return self.list_files()
        if not is_file:
            return self.answer(404, {})
        revision, name = map(unquote, rest.split("/", 1))
        hub.requests.append((self.command, revision, name))
        commit = hub.branches.get((model, revision), revision)
        files = hub.commits.get((model, commit))
        if commit == revision and not hub.serves_commits:
            return self.answer(404, {})
        if name in hub.broken:
            return self.answer(hub.broken[name], {})
        if files and name in files:
            etag = f'"{hashlib.sha1(files[name]).hexdigest()}"'
            if self.command == "GET":
                hub.after_download()
            return self.answer(200, {"X-Repo-Commit": commit, "ETag": etag}, files[name])
        if hub.absent != "hub":
            return self.answer(hub.absent if files else 404, {})
        if files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if any(model == known for known, _ in hub.commits):
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        return self.answer(401, {})

    do_HEAD = do_GET

    def list_files(self):
        hub = self.server
        model, revision = self.path.removeprefix("/api/models/").partition("?")[0].split("/tree/")
        if not any(model == known for known, _ in hub.commits):
            return self.answer(401, {})
        files = hub.commits.get((model, hub.branches.get((model, revision), revision)))
        if not files:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        entries = [{"type": "file", "path": name, "size": 0, "oid": "0"} for name in files]
        return self.answer(200, {}, json.dumps(entries).encode())

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def mock_hub(cache, monkeypatch):
    """This process and its children use the mirror, with no token and with an empty `cache`."""
    with Hub() as hub:
        settings = {"HF_HUB_CACHE": str(cache), "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
        settings |= {"HF_HUB_OFFLINE": "", "HF_HUB_DISABLE_TELEMETRY": "1"}
        for name, value in (settings | {"HF_ENDPOINT": hub.url}).items():
            monkeypatch.setenv(name, value)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        settings |= {"ENDPOINT": hub.url, "HUGGINGFACE_CO_URL_TEMPLATE": template}
        for name, value in settings.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
