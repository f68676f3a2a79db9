"""A stand-in for wandb's server on loopback, with just enough of its API for a sweep, and for stopping and resuming."""

import contextlib
import gzip
import json
import threading
from collections import defaultdict
from dataclasses import dataclass, field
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


@dataclass
class Run:
    fields: dict = field(default_factory=dict)
    files: dict = field(default_factory=lambda: defaultdict(dict))  # the lines of each, by their number
    projects: set = field(default_factory=set)  # the real server would have a run in each
    exit_codes: list = field(default_factory=list)
    preemptions: int = 0
    stopped: bool = False  # by the Stop button, or by early termination

    @property
    def history(self):
        """A log that is uploaded again keeps its `_step`s, by which wandb knows a row that it has."""
        lines = sorted(self.files["wandb-history.jsonl"].items())
        return list({row["_step"]: row for row in (json.loads(line) for _, line in lines)}.values())

    @property
    def summary(self):
        return json.loads(self.files["wandb-summary.json"].get(0, "{}"))

    def stream(self, request):
        for name, chunk in request.get("files", {}).items():
            self.files[name].update(enumerate(chunk["content"], 0 if "summary" in name else chunk["offset"]))
        self.preemptions += request.get("preempting", False)
        self.exit_codes += [request["exitcode"]] if "exitcode" in request else []
        return {"stopped": self.stopped}

    def resume_status(self):
        return {
            "id": "1",
            "name": self.fields["name"],
            "config": "{}",
            "wandbConfig": '{"t": {}}',
            "summaryMetrics": json.dumps(self.summary),
            "historyLineCount": len(self.files["wandb-history.jsonl"]),
            "historyTail": json.dumps([json.dumps(row) for row in self.history[-1:]]),
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "logLineCount": 0,
        }


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
        if self.path == "/graphql":
            reply = {"data": self.server.answer(request["query"], request.get("variables") or {})}
        elif not self.path.endswith("/file_stream"):
            reply = {}
        elif self.server.takes_rows:
            reply = self.server.runs[self.path.split("/")[-2]].stream(request)
        else:
            return self.send_error(503)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    def __init__(self, overrides):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.overrides = f"http://127.0.0.1:{self.server_port}", overrides
        self.sweep, self.commands, self.runs, self.takes_rows = None, [], {}, True

    def answer(self, query, variables):
        run = self.runs.get(variables.get("name"))
        if "upsertSweep" in query:
            self.sweep = {"name": "sweep1", "config": variables["config"], "project": PROJECT, "runs": {"edges": []}}
            self.commands = [self.first_run(yaml.safe_load(variables["config"]))]
            return {"upsertSweep": {"sweep": self.sweep}}
        if "agentHeartbeat" in query:
            commands, self.commands = self.commands, []
            return {"agentHeartbeat": {"commands": json.dumps(commands)}}
        if "upsertBucket" in query:
            run = self.runs.setdefault(variables["name"], Run())
            run.projects.add(variables["project"])
            run.fields |= {name: value for name, value in variables.items() if value is not None}
            return {"upsertBucket": {"bucket": {"id": "1", "name": variables["name"], "project": PROJECT}}}
        if "RunResumeStatus" in query:
            return {"model": PROJECT | {"bucket": run and run.resume_status()}}
        return {
            "viewer": {"id": "1", "entity": "my-team", "username": "my-team", "teams": {"edges": []}},
            "project": {"sweep": self.sweep, "run": run and {"stopped": run.stopped, "shouldStop": run.stopped}},
            "createRunFiles": {"files": []},
            "createAgent": {"agent": {"id": "1"}},
        }

    def prune(self, name):
        self.runs[name].stopped = True
        self.commands.append({"type": "stop", "run_id": name})

    def first_run(self, sweep):
        args = assign(sweep, 0, **self.overrides)
        return {"type": "run", "run_id": "run1", "program": sweep["program"], "args": args}


@contextlib.contextmanager
def serving(**overrides):
    with Server(overrides) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server
        finally:
            server.shutdown()
