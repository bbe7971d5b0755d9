"""A stand-in for the model hub, to run in a container: whatever the model's name, its files are those in /model."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

FOLDER = Path("/model")
PORT = 8080


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path.startswith("/api/"):
            listing = {"id": "any", "siblings": [{"rfilename": path.name} for path in FOLDER.iterdir()]}
            return self.reply(200, json.dumps(listing).encode(), {})
        path = FOLDER / self.path.rpartition("/")[2]
        if not path.is_file():
            return self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})
        body = path.read_bytes()
        headers = {"ETag": hashlib.sha256(body).hexdigest()}
        if asked := re.match(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            first, end = int(asked[1]), min(int(asked[2]) + 1, len(body))
            return self.reply(206, body[first:end], headers | {"Content-Range": f"bytes {first}-{end - 1}/{len(body)}"})
        self.reply(200, body, headers)

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"X-Repo-Commit": "a" * 40, "Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


if __name__ == "__main__":
    with ThreadingHTTPServer(("0.0.0.0", PORT), Handler) as server:
        print("listening", flush=True)
        server.serve_forever()
