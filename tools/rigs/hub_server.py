"""A stand-in for the model hub on 127.0.0.1: python tools/rigs/hub_server.py [--fail REGEX:FAULT] ROOT COMMAND...

It serves each folder ROOT/OWNER/NAME as the repository OWNER/NAME, and runs the command with HF_ENDPOINT set to it.
"""

import argparse
import hashlib
import json
import math
import os
import re
import subprocess
import sys
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Self

COMMIT = "a" * 40
CUT = "cut"
GATED = "gated"
ROUTE = re.compile(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(resolve|tree|revision)/[^/]+(?:/(.+))?)?")


@dataclass
class Fault:
    pattern: str
    """It is searched for in the request's method and path, such as `GET /owner/name/resolve/main/config.json`."""
    kind: str
    """An HTTP status, `cut` for a download that ends half-way, or `gated` for terms that were not accepted."""
    times: float = math.inf


class Hub(ThreadingHTTPServer):
    def __init__(self, root: Path) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.root = root
        self.faults: list[Fault] = []
        self.requests: list[str] = []

    @property
    def endpoint(self) -> str:
        return f"http://127.0.0.1:{self.server_port}"

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def take_fault(self, request: str) -> str | None:
        for fault in self.faults:
            can_happen = fault.kind != CUT or request.startswith("GET")
            if can_happen and fault.times > 0 and re.search(fault.pattern, request):
                fault.times -= 1
                return fault.kind
        return None


class Handler(BaseHTTPRequestHandler):
    server: Hub

    def log_message(self, *_: object) -> None:
        pass

    def answer(self, status: int, headers: dict[str, str] | None = None, body: bytes = b"") -> None:
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if self.fault == CUT else body)

    def send_file(self, file: Path) -> None:
        body = file.read_bytes()
        digest = hashlib.sha256 if file.suffix in (".safetensors", ".bin") else hashlib.sha1
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{digest(body).hexdigest()}"'}
        resumed = re.fullmatch(r"bytes=(\d+)-", self.headers.get("Range", ""))
        if not resumed:
            return self.answer(200, headers, body)
        start = int(resumed[1])
        return self.answer(206, headers | {"Content-Range": f"bytes {start}-{len(body) - 1}/{len(body)}"}, body[start:])

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        self.server.requests.append(f"{self.command} {path}")
        self.fault = self.server.take_fault(f"{self.command} {path}")
        if self.fault == GATED:
            return self.answer(403, {"X-Error-Code": "GatedRepo"})
        if self.fault not in (None, CUT):
            return self.answer(int(self.fault))
        asked = ROUTE.fullmatch(path)
        if not asked:
            return self.answer(404)
        name, verb, inside = asked.groups()
        repository = self.server.root / name
        if not repository.is_dir():
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        target = repository / (inside or "")
        if not (target.is_file() if verb == "resolve" else target.is_dir()):
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        if verb == "resolve":
            return self.send_file(target)
        sizes = {str(file.relative_to(repository)): file.stat().st_size for file in target.rglob("*") if file.is_file()}
        listing: object = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": file} for file in sizes]}
        if verb == "tree":
            listing = [{"type": "file", "path": file, "size": size, "oid": "0" * 40} for file, size in sizes.items()]
        return self.answer(200, body=json.dumps(listing).encode())

    do_HEAD = do_GET


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fail", action="append", default=[], help="answer matching requests with a status, or cut")
    parser.add_argument("root", type=Path)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    with Hub(options.root) as hub:
        hub.faults = [Fault(*fault.rsplit(":", 1)) for fault in options.fail]
        return subprocess.call(options.command, env=os.environ | {"HF_ENDPOINT": hub.endpoint})


if __name__ == "__main__":
    sys.exit(main())
