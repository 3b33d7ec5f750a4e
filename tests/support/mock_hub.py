"""A Hugging Face Hub on this machine. A model's name says how it misbehaves.

Run as a module, this is a user of that Hub: it tries each model, and prints what it saw as JSON.
"""

import hashlib
import io
import json
import re
import threading
import time
from collections import Counter
from contextlib import contextmanager, redirect_stderr, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "a" * 40
IMPATIENT = 0.15  # seconds; stands in for the client's limits, and for labkit's first one
SLOW = 0.3


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        with suppress(ConnectionError):  # the client gave up
            self.answer()

    do_HEAD = do_GET

    def answer(self):
        name, rest = re.search(r"/mock/([\w-]+)(.*?)(?:\?|$)", self.path).groups()
        folder = self.server.folder / ("sharded" if "shard" in name else "whole")
        file = folder / rest.rpartition("/")[2]
        weights = file.suffix == ".safetensors"
        self.server.requests[name, self.command, file.name] += 1
        tries = self.server.requests[name, self.command, file.name]
        if name == "gated":
            return self.send(401, {"X-Error-Code": "GatedRepo"})
        if name == "missing":
            return self.send(404, {"X-Error-Code": "RepoNotFound"})
        if name == "throttled" or (name == "busy" and (weights or file.name == "config.json") and tries <= 2):
            return self.send(429, {"Retry-After": 7})
        if name == "proxied":
            return self.send(403, body=b"<html>Blocked by your organisation</html>")
        if name == "forbidden":
            return self.send(403, {"X-Error-Message": "Please enable access to public gated repositories"})
        if name == "later-down" and file.name == "adapter_config.json":  # a mirror's 404 is not remembered
            return self.send(503 if self.server.requests[name, "GET", "switch-off"] else 404)
        if self.server.requests[name, "GET", "switch-off"]:
            return self.send(200 if file.name == "switch-off" else 503)
        if name == "down" or (name == "failing" and weights):
            return self.send(503)
        if name == "failing-shard" and file.name.startswith("model-00002") and self.command == "GET" and tries == 1:
            return self.send(500)
        if name == "silent" or (name == "slow" and (weights or file.name == "config.json")):
            time.sleep(SLOW)
        if self.path.startswith("/api/") and "/tree/" not in rest:
            return self.send(200, body=json.dumps({"id": f"mock/{name}", "sha": COMMIT, "siblings": []}).encode())
        if name == "shards-ahead" and file.name == "processor_config.json":  # as a mirror says it
            return self.send(404)
        if self.path.startswith("/api/") or not file.is_file():  # like a mirror, it cannot list files
            return self.send(404, {"X-Error-Code": "EntryNotFound"})
        body = b'{"model_type": "vit"}' if name == "no-decoder" and file.name == "config.json" else file.read_bytes()
        headers = {"ETag": f'"{hashlib.sha256(body).hexdigest()}"'}
        breaks = name in ("stalled", "cut") or (name == "stalled-once" and tries == 1)
        if weights and breaks and self.command == "GET":
            self.send(200, headers, body, sent=100)
            return time.sleep(0 if name == "cut" else 4 * SLOW)
        self.send(200, headers, body)

    def send(self, status, headers=(), body=b"", sent=None):
        self.send_response(status)
        for name, value in {"X-Repo-Commit": COMMIT, "Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[:sent] if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@contextmanager
def serving(folder):
    """`folder` holds a model twice, as whole/ and sharded/."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.requests = folder, Counter()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def visit():
    from huggingface_hub import constants, get_session

    import labkit
    from labkit.data.sources import _look_up
    from labkit.foundation.models import hub

    pauses = []
    time.sleep = pauses.append  # the client's, between its tries
    constants.HF_HUB_ETAG_TIMEOUT = constants.HF_HUB_DOWNLOAD_TIMEOUT = hub.PROMPTLY = IMPATIENT
    seen = {}

    def load(name):
        return sum(weight.sum().item() for weight in labkit.load(name).hf.parameters())

    def attempt(label, action=load):
        pauses.clear()
        with redirect_stderr(io.StringIO()) as shown:
            try:
                result = action(f"mock/{label.split()[0]}")
            except labkit.LabkitError as error:
                result = str(error)
        seen[label] = {"result": result, "shown": shown.getvalue(), "pauses": pauses.copy()}

    for name in ("whole", "config-first"):
        hub.read_config(f"mock/{name}")
    for label in ("whole", "whole again", "sharded", "sharded again", "gated", "missing", "down", "failing", "slow"):
        attempt(label)
    for label in ("cut", "no-decoder", "busy", "throttled", "proxied", "forbidden"):
        attempt(label)
    for label in ("throttled data", "proxied data"):
        attempt(label, lambda name: _look_up(name)[1])
    attempt("later-down")
    get_session().get(f"{constants.ENDPOINT}/mock/later-down/switch-off")
    attempt("later-down again")
    attempt("failing-shard")
    attempt("failing-shard is downloaded", hub.is_downloaded)
    attempt("failing-shard again")
    attempt("shards-ahead download", hub.download)
    hub.SILENCE = IMPATIENT
    attempt("stalled")
    hub.SILENCE = 2 * SLOW
    attempt("stalled-once")
    hub.PATIENCE = IMPATIENT
    attempt("silent")
    constants.HF_HUB_OFFLINE = True
    attempt("shards-ahead offline")
    attempt("config-first offline")
    print(json.dumps(seen))


if __name__ == "__main__":
    visit()
