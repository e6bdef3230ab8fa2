"""A Hugging Face hub on loopback, which serves folders and fails on demand."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

HANG_UP = 0  # in place of a status


class MockHub(ThreadingHTTPServer):
    """A repository `owner/NAME` is the folder `root/NAME`. Its commit follows its content."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.reset(None)

    def reset(self, root):
        self.root = root
        self.faults = {}  # the end of a URL's path -> the status; "" is every path
        self.is_mirror = False  # whose 404 lacks the hub's headers, and which ignores ranges


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        for end, status in hub.faults.items():
            if path.endswith(end):
                return None if status == HANG_UP else self.reply(status)
        match = re.fullmatch(r"(?:/api/models)?/owner/([^/]+)(?:/(\w+)/[^/]+(?:/(.+))?)?", path)
        if not match or not (folder := Path(hub.root, match[1])).is_dir():
            return self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        kind, name = match[2], match[3] or ""
        paths = (file for file in sorted(folder.rglob("*")) if file.is_file())
        files = {str(file.relative_to(folder)): file.read_bytes() for file in paths}
        commit = digest(b"".join(files.values()))
        headers = {"X-Repo-Commit": commit}
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if kind == "resolve" and name in files and span and not hub.is_mirror:
            return self.reply(206, files[name][int(span[1]) : int(span[2]) + 1], headers)
        if kind == "resolve" and name in files:
            return self.reply(200, files[name], headers | {"ETag": f'"{digest(files[name])}"'})
        if kind == "tree" and (listed := [each for each in files if each.startswith(name)]):
            entries = [
                {"type": "file", "path": each, "size": len(files[each]), "oid": digest(files[each])}
                for each in listed
            ]
            return self.reply(200, json.dumps(entries).encode())
        if kind in (None, "revision"):
            siblings = [{"rfilename": each} for each in files]
            info = {"id": f"owner/{match[1]}", "sha": commit, "siblings": siblings}
            return self.reply(200, json.dumps(info).encode())
        headers["X-Error-Code"] = "EntryNotFound"
        return self.reply(404, headers={} if hub.is_mirror else headers)

    do_HEAD = do_GET

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in ((headers or {}) | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()
