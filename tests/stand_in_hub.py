"""The Hub's data sets and models, on loopback: paged listings, commits, rate limits and dropped connections."""

import collections
import contextlib
import hashlib
import json
import re
import threading
import urllib.parse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_API = re.compile(r"/api/(?:datasets|models)/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+)(?:/(.+))?)?")
_FILE = re.compile(r"(?:/datasets)?/([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)")


class Hub(ThreadingHTTPServer):
    """`faults` maps a kind of request (info, tree or resolve) to a cycle of "ok", "limit" and "drop"."""

    daemon_threads = True

    def __init__(self, page=3):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.page = f"http://127.0.0.1:{self.server_port}", page
        self.commits, self.faults, self.lock = collections.defaultdict(dict), {}, threading.Lock()
        self.asked, self.failed, self.served = collections.Counter(), collections.Counter(), []

    def commit(self, name, folder, branch="main"):
        """The folder's files, as they are now, must stay as they are."""
        files = {}
        for path in sorted(filter(lambda path: path.is_file(), folder.rglob("*"))):
            with path.open("rb") as file:
                files[path.relative_to(folder).as_posix()] = path, hashlib.file_digest(file, "sha1").hexdigest()
        sha = hashlib.sha1(repr([name, self.url, [(key, oid) for key, (_, oid) in files.items()]]).encode()).hexdigest()
        self.commits[name][sha] = self.commits[name][branch] = sha, files
        return sha

    def handle_error(self, request, address):
        """A client that was killed."""


@contextlib.contextmanager
def serving(page=3):
    with Hub(page) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def do_GET(self):
        hub, url = self.server, urllib.parse.urlsplit(self.path)
        found = _API.fullmatch(url.path) or _FILE.fullmatch(url.path)
        name, kind, revision, path = (urllib.parse.unquote(each or "") for each in found.groups())
        kind = kind if kind in ("tree", "resolve") else "info"
        with hub.lock:
            cycle = hub.faults.get(kind, ["ok"])
            self.fault = cycle[hub.asked[kind] % len(cycle)]
            hub.asked[kind] += 1
            hub.failed[kind, self.fault] += self.fault != "ok"
        if self.fault == "limit":
            return self.answer(b"{}", 429, {"Retry-After": "0"})
        if name not in hub.commits:
            return self.answer(b"{}", 404, {"X-Error-Code": "RepoNotFound"})
        if (revision or "main") not in hub.commits[name]:
            return self.answer(b"{}", 404, {"X-Error-Code": "RevisionNotFound"})
        sha, files = hub.commits[name][revision or "main"]
        if kind == "info":
            return self.answer(
                json.dumps({"id": name, "sha": sha, "siblings": [{"rfilename": each} for each in files]}).encode()
            )
        if kind == "tree":
            return self.listing(files, path, url)
        start, stop = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "bytes=0-").groups()
        with files[path][0].open("rb") as file:
            file.seek(int(start))
            content = file.read(int(stop) + 1 - int(start) if stop else -1)
        hub.served.append((path, len(content)))
        headers = {"X-Repo-Commit": sha, "ETag": files[path][1]}
        return self.answer(content, 206 if self.headers["Range"] else 200, headers)

    do_HEAD = do_GET

    def listing(self, files, folder, url):
        query, entries = dict(urllib.parse.parse_qsl(url.query)), {}
        for name, (path, oid) in files.items():
            if name.startswith(prefix := f"{folder}/" * bool(folder)):
                parts = name.removeprefix(prefix).split("/")
                for depth in range(1, len(parts) + 1 if query.get("recursive", "").lower() == "true" else 2):
                    own = (
                        {"type": "file", "size": path.stat().st_size} if depth == len(parts) else {"type": "directory"}
                    )
                    entries[prefix + "/".join(parts[:depth])] = own | {"oid": oid}
        if not entries:
            return self.answer(b"{}", 404, {"X-Error-Code": "EntryNotFound"})
        first = int(query.get("cursor", 0))
        stop = first + self.server.page
        following = f"{self.server.url}{url.path}?{urllib.parse.urlencode(query | {'cursor': stop})}"
        page = [entry | {"path": name} for name, entry in list(entries.items())[first:stop]]
        return self.answer(
            json.dumps(page).encode(), 200, {"Link": f'<{following}>; rel="next"'} if stop < len(entries) else {}
        )

    def answer(self, content, status=200, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content[: len(content) // 2] if self.fault == "drop" else content)
