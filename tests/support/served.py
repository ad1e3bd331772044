"""A server process, and a client that talks to it as users' programs do."""

import json
import os
import subprocess
import sys
import time

import httpx
from cluster import free_port, stop

from support import wait_until

TOKEN = "test-token"
ENDED = ("completed", "stopped", "failed", "cancelled")


class Served:
    def __init__(self, *args, module=("sprag", "serve"), env=None, cwd=None, prefix=""):
        self.url = f"http://127.0.0.1:{(port := free_port())}"
        self.command = [sys.executable, "-m", *module, "--port", str(port), *map(str, args)]
        self.options = {"env": os.environ | (env or {}), "cwd": cwd, "stdout": subprocess.DEVNULL}
        headers, limits = {"Authorization": f"Bearer {TOKEN}"}, httpx.Limits(max_connections=None)
        self.http = httpx.Client(base_url=self.url + prefix, headers=headers, timeout=120, limits=limits)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.http.close()
        stop(self.process)

    def start(self):
        self.process = subprocess.Popen(self.command, **self.options)
        wait_until(self._is_up)

    def _is_up(self):
        assert self.process.poll() is None
        try:
            return self.http.get("/healthz").is_success
        except httpx.TransportError:
            return False

    def submit(self, task, **options):
        answer = self.http.post("/api/runs", json={"task": task}, **options)
        assert answer.status_code == 201, answer.text
        return answer.json()["id"]

    def get(self, id):
        return self.http.get(f"/api/runs/{id}").json()

    def post(self, id, verb, **body):
        return self.http.post(f"/api/runs/{id}/{verb}", json=body)

    def until(self, id, *statuses, seconds=90):
        wait_until(lambda: self.get(id)["status"] in (statuses or ENDED), seconds)
        return self.get(id)

    def frames(self, id, after=0):
        """Each frame of one connection, as its id and its event."""
        with self.http.stream("GET", f"/api/runs/{id}/events", headers={"Last-Event-ID": str(after)}) as response:
            number = None
            for line in response.iter_lines():
                if line.startswith("id: "):
                    number = int(line[4:])
                elif line.startswith("data: "):
                    yield number, json.loads(line[6:])
                    number = None

    def follow(self, id, seconds=180):
        """All of a run's stored events, reconnecting as a browser would."""
        events, deadline = [], time.monotonic() + seconds
        while not (events and events[-1]["type"] == "run_ended") and time.monotonic() < deadline:
            try:
                for number, event in self.frames(id, events[-1]["seq"] if events else 0):
                    events += [event] if number else []
            except httpx.TransportError:
                time.sleep(0.1)
        return events
