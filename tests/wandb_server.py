"""A stand-in for W&B's service: what its own agent and client need for a sweep, with a fixed list of trials."""

import gzip
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = json.loads(gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body)
        with self.server.lock:
            answer = self.server.stream(self.path, request) if "file_stream" in self.path else self.server.ask(request)
        self.reply(json.dumps(answer).encode())

    def do_PUT(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.reply(b"")

    def reply(self, body):
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


class Service(ThreadingHTTPServer):
    def __init__(self, sweep, trials):
        super().__init__(("127.0.0.1", 0), Handler)
        self.sweep, self.trials, self.lock = sweep, list(trials), threading.Lock()
        self.runs, self.given, self.to_stop = {}, 0, set()
        self.environment = {
            "WANDB_BASE_URL": f"http://127.0.0.1:{self.server_port}",
            "WANDB_API_KEY": "0" * 40,
            "WANDB_ERROR_REPORTING": "false",
        }

    def run(self, name):
        return self.runs.setdefault(name, {"history": [], "exits": [], "config": {}})

    def stream(self, path, request):
        run = self.run(path.split("/")[-2])
        run["history"] += map(json.loads, request.get("files", {}).get("wandb-history.jsonl", {}).get("content", []))
        run["exits"] += [request["exitcode"]] if request.get("complete") else []
        return {}

    def commands(self, running):
        if running or self.given == len(self.trials):
            return (
                [{"type": "stop", "run_id": name} for name in running if name in self.to_stop]
                if running
                else [{"type": "exit"}]
            )
        values, self.given = self.trials[self.given], self.given + 1
        arguments = {key: {"value": value} for key, value in values.items()}
        return [{"type": "run", "run_id": f"t{self.given}", "args": arguments, "program": ""}]

    def ask(self, request):
        operation, variables = (
            re.search(r"(?:query|mutation)\s*(\w*)", request["query"])[1],
            request.get("variables") or {},
        )
        project = {"id": "p", "name": "project", "entity": {"id": "e", "name": "team"}}
        data = {"viewer": {"id": "v", "entity": "team", "username": "user", "flags": "{}", "teams": {"edges": []}}}
        data["project"] = None
        if operation == "SweepWithRuns":
            data = {"project": {"sweep": {"config": self.sweep, "runs": {"edges": []}}}}
        elif operation == "CreateAgent":
            data = {"createAgent": {"agent": {"id": "agent"}}}
        elif operation == "Heartbeat":
            data = {"agentHeartbeat": {"commands": json.dumps(self.commands(json.loads(variables["runState"])))}}
        elif operation == "UpsertBucket":
            name = variables.get("name") or variables["id"]
            self.run(name)["config"] |= json.loads(variables.get("config") or "{}")
            data = {"upsertBucket": {"bucket": {"id": name, "name": name, "displayName": name, "project": project}}}
        elif operation == "RunResumeStatus":
            data = {"model": {**project, "bucket": None}}
        elif operation == "CreateRunFiles":
            files = [{"name": name, "uploadUrl": self.environment["WANDB_BASE_URL"]} for name in variables["files"]]
            data = {"createRunFiles": {"runID": variables["run"], "uploadHeaders": [], "files": files}}
        elif request["query"].lstrip().startswith("mutation"):
            return {"errors": [{"message": "The stand-in keeps no artifacts."}]}
        elif "serverInfo" in request["query"]:
            data["serverInfo"] = {"features": []}
        return {"data": data}


@contextmanager
def wandb_service(sweep, trials):
    with Service(sweep, trials) as service:
        threading.Thread(target=service.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield service
        finally:
            service.shutdown()
