"""Folders served on loopback as the Hub serves datasets and models."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlparse

COMMIT = "c" * 40  # of every branch
ADDRESS = re.compile(
    r"(/api)?(/models)?/(?P<repository>(datasets/)?[^/]+/[^/]+)"
    r"(/(?P<action>[^/]+)/?(?P<revision>[^/]*)/?(?P<name>.*))?"
)


@contextmanager
def fake_hub(
    folder, repository="HuggingFaceFW/fineweb", faults=None, refusal=None, others=None, gated=()
):
    """Yield the server's address, and the list of the files that it has sent.

    Args:
        faults: by "list", "HEAD" and "GET", what to do in place of the first answers: a status,
            "drop" (say nothing) or "cut" (send half). They are used up.
        refusal: a status and headers, with which to answer every request.
        others: further folders, by a model's id or by `datasets/` and a dataset's.
        gated: those of them that can be listed, but whose files are refused.
    """
    folders = {f"datasets/{repository}": folder} | (others or {})
    sent = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlparse(self.path)
            asked = ADDRESS.fullmatch(unquote(url.path))
            waiting = (faults or {}).get("list" if "/tree/" in url.path else self.command)
            self.fault = waiting.pop(0) if waiting else None
            if refusal:
                self.answer(refusal[0], b"{}", refusal[1])
            elif self.fault == "drop":
                self.close_connection = True
            elif isinstance(self.fault, int):
                self.answer(self.fault, b"{}")
            elif not asked or asked["repository"] not in folders:
                self.answer(403, b"{}", {"X-Error-Code": "GatedRepo"})
            else:
                self.serve(**asked.groupdict(""), is_deep="recursive=true" in url.query.lower())

        do_HEAD = do_POST = do_GET

        def serve(self, repository, action, revision, name, is_deep):
            root = folders[repository]
            path, commit = root / name, {"X-Repo-Commit": revision.replace("main", COMMIT)}
            if action in ("", "revision"):
                facts = {"id": repository.removeprefix("datasets/"), "sha": COMMIT}
                self.answer(200, json.dumps(facts).encode())
            elif action == "tree" and path.is_dir():
                self.list(root, path.rglob("*") if is_deep else path.iterdir())
            elif action == "paths-info":
                form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
                self.list(root, (root / each for each in form["paths"] if (root / each).exists()))
            elif repository in gated:
                self.answer(403, b"{}", {"X-Error-Code": "GatedRepo"})
            elif action == "resolve" and path.is_file():
                sent.extend([name] * (self.command == "GET"))
                self.answer(200, path.read_bytes(), {"ETag": entry(root, path)["oid"]} | commit)
            else:
                self.answer(404, b"{}", {"X-Error-Code": "EntryNotFound"} | commit)

        def list(self, root, paths):
            self.answer(200, json.dumps([entry(root, path) for path in paths]).encode())

        def answer(self, status, body, headers=None):
            self.send_response(status)
            for key, value in {"Content-Length": len(body), **(headers or {})}.items():
                self.send_header(key, value)
            self.end_headers()
            body = body[: len(body) // 2] if self.fault == "cut" else body
            self.wfile.write(body * (self.command == "GET"))

        def log_message(self, *_):
            pass

    def entry(root, path):
        content = path.read_bytes() if path.is_file() else b""
        return {
            "type": "file" if path.is_file() else "directory",
            "path": path.relative_to(root).as_posix(),
            "size": len(content),
            "oid": hashlib.sha1(content).hexdigest(),
        }

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", sent
        finally:
            server.shutdown()
