"""What the proxy, a cache's overlay and a picture cost, each beside doing without."""

import io
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from PIL import Image

from sprag import Agent, Sandbox
from sprag.testing import ScriptedModel, call

ROUNDS = 3
PORT = 8479
WORK = {
    "Download 200 MB": f"curl -s -o /dev/null localhost:{PORT}/large",
    "500 small requests": f"curl -s -o /dev/null 'localhost:{PORT}/small?[1-500]'",
    "Read 5,000 cached files": "cat ~/.cargo/registry/a/* > /dev/null",
}


def seconds(workspace, calls, sandbox=None):
    """How long each call takes, less the time of an empty command."""
    empty, times = call("run_bash", command="true"), []
    agent = Agent(ScriptedModel(empty, empty, *calls, "Done."), workspace=workspace, sandbox=sandbox)
    agent.run_sync("Go.", on_event=lambda event: event.type == "replied" and times.append(time.perf_counter()))
    _, base, *rest = (after - before for before, after in pairwise(times))
    return [it - base if made.name == "run_bash" else it for it, made in zip(rest, calls, strict=True)]


def timed(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def prepare(top):
    for folder in ("home/.cargo/registry/a", "served", "project"):
        (top / folder).mkdir(parents=True)
    for number in range(5000):
        (top / f"home/.cargo/registry/a/{number}").write_text("x" * 2000)
    (top / "served/large").write_bytes(bytes(200_000_000))
    (top / "served/small").write_text("x")
    Image.effect_mandelbrot((3840, 2160), (-2, -1, 1, 1), 100).convert("RGB").save(top / "project/shot.png")
    os.environ.update(HOME=str(top / "home"), SPRAG_HOME=str(top / "state"))


def one_round(top):
    plain = [timed(lambda it=it: subprocess.run(["bash", "-c", it], check=True)) for it in WORK.values()]
    plain.append(timed(lambda: Image.open(top / "project/shot.png").save(io.BytesIO(), "PNG")))
    calls = [*(call("run_bash", command=it) for it in WORK.values()), call("read_file", path="shot.png")]
    return plain, seconds(top / "project", calls, Sandbox(hosts=["localhost"]))


def main():
    with tempfile.TemporaryDirectory() as temporary:
        prepare(top := Path(temporary).resolve())
        serving = [sys.executable, "-m", "http.server", "-b", "127.0.0.1", "-d", top / "served", str(PORT)]
        with subprocess.Popen(serving, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
            try:
                time.sleep(1)
                rounds = [one_round(top) for _ in range(ROUNDS)]
            finally:
                server.terminate()
    print("| Work | Plain | In Sprag | Ratio |\n|---|---|---|---|")
    for index, name in enumerate([*WORK, "Read a 4K screenshot"]):
        plain, own = (statistics.median(pair[side][index] for pair in rounds) for side in (0, 1))
        print(f"| {name} | {plain * 1000:,.0f} ms | {own * 1000:,.0f} ms | {own / plain:.1f} |")


if __name__ == "__main__":
    main()
