"""A folder served on loopback as the Hub serves a dataset."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

COMMIT = "c" * 40  # of every branch


@contextmanager
def fake_hub(folder, repository="HuggingFaceFW/fineweb", faults=None, refusal=None):
    """Yield the server's address, and the list of the files that it has sent.

    Args:
        faults: by "list", "HEAD" and "GET", what to do in place of the first answers: a status,
            "drop" (say nothing) or "cut" (send half). They are used up.
        refusal: a status and headers, with which to answer every request.
    """
    sent = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlparse(self.path).path)
            tree, resolve = f"/api/datasets/{repository}/tree/", f"/datasets/{repository}/resolve/"
            revision, _, name = path.removeprefix(tree).removeprefix(resolve).partition("/")
            waiting = (faults or {}).get("list" if path.startswith(tree) else self.command)
            self.fault = waiting.pop(0) if waiting else None
            if refusal:
                self.answer(refusal[0], b"{}", refusal[1])
            elif self.fault == "drop":
                self.close_connection = True
            elif isinstance(self.fault, int):
                self.answer(self.fault, b"{}")
            elif path.startswith(f"/api/datasets/{repository}/revision/"):
                self.answer(200, json.dumps({"id": repository, "sha": COMMIT}).encode())
            elif path.startswith(tree) and (folder / name).is_dir():
                entries = [entry(file) for file in (folder / name).iterdir()]
                self.answer(200, json.dumps(entries).encode())
            elif path.startswith(resolve) and (folder / name).is_file():
                sent.extend([name] * (self.command == "GET"))
                headers = {"ETag": entry(folder / name)["oid"], "X-Repo-Commit": revision}
                self.answer(200, (folder / name).read_bytes(), headers)
            elif path.startswith(tree):
                self.answer(404, b"{}", {"X-Error-Code": "EntryNotFound"})
            else:
                self.answer(403, b"{}", {"X-Error-Code": "GatedRepo"})

        do_HEAD = do_GET

        def answer(self, status, body, headers=None):
            self.send_response(status)
            for key, value in {"Content-Length": len(body), **(headers or {})}.items():
                self.send_header(key, value)
            self.end_headers()
            body = body[: len(body) // 2] if self.fault == "cut" else body
            self.wfile.write(body * (self.command == "GET"))

        def log_message(self, *_):
            pass

    def entry(file):
        name, content = file.relative_to(folder).as_posix(), file.read_bytes()
        oid = hashlib.sha1(content).hexdigest()
        return {"type": "file", "path": name, "size": len(content), "oid": oid}

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", sent
        finally:
            server.shutdown()
