"""A stand-in for wandb's server on loopback, with just enough of its API for one sweep of one run."""

import contextlib
import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import yaml

PROJECT = {"id": "1", "name": "my-paper", "entity": {"id": "1", "name": "my-team"}}


def assign(sweep, end, **overrides):
    """Each parameter's first or least value, if `end` is 0; its last or greatest, if -1."""
    values = {
        name: spec.get("values", [spec.get("min", spec.get("value")), spec.get("max", spec.get("value"))])[end]
        for name, spec in sweep["parameters"].items()
    }
    return {name: {"value": value} for name, value in (values | overrides).items()}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
        if self.path == "/graphql":
            reply = {"data": self.server.answer(request["query"], request.get("variables") or {})}
        else:
            self.server.streamed.append(request)
            reply = {}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    def __init__(self, overrides):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.overrides = f"http://127.0.0.1:{self.server_port}", overrides
        self.sweep, self.commands, self.runs, self.streamed = None, [], [], []

    def answer(self, query, variables):
        if "upsertSweep" in query:
            self.sweep = {"name": "sweep1", "config": variables["config"], "project": PROJECT, "runs": {"edges": []}}
            self.commands = [self.first_run(yaml.safe_load(variables["config"]))]
            return {"upsertSweep": {"sweep": self.sweep}}
        if "agentHeartbeat" in query:
            commands, self.commands = self.commands, []
            return {"agentHeartbeat": {"commands": json.dumps(commands)}}
        if "upsertBucket" in query:
            self.runs.append(variables)
            return {"upsertBucket": {"bucket": {"id": "1", "name": variables["name"], "project": PROJECT}}}
        return {
            "viewer": {"id": "1", "entity": "my-team", "username": "my-team", "teams": {"edges": []}},
            "project": {"sweep": self.sweep},
            "createRunFiles": {"files": []},
            "createAgent": {"agent": {"id": "1"}},
        }

    def first_run(self, sweep):
        args = assign(sweep, 0, **self.overrides)
        return {"type": "run", "run_id": "run1", "program": sweep["program"], "args": args}

    def history(self):
        chunks = [request.get("files", {}).get("wandb-history.jsonl", {}) for request in self.streamed]
        return [json.loads(line) for chunk in chunks for line in chunk.get("content", [])]


@contextlib.contextmanager
def serving(**overrides):
    with Server(overrides) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server
        finally:
            server.shutdown()
