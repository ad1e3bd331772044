"""Many runs at once in one server, each with an SSE client, against a scripted model that takes 2 s a reply.

python benchmarks/server.py [RUNS] [--cluster]
With `--cluster`, the runs are on one worker, with PostgreSQL and Temporal, to give the cost of a step there.
"""

import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path

from gauges import family_cpu_seconds, peak_megabytes

sys.path.insert(0, str(Path(__file__).parents[1] / "scripts"))
import cluster

RUNS, STEPS, REPLY_SECONDS = next((int(it) for it in sys.argv[1:] if it.isdigit()), 500), 10, 2
AGENT = '''
from sprag import Agent

def look_up(n: int) -> str:
    """Look a number up."""
    return f"{n} " * 500

agent = Agent("anthropic:claude-sonnet-5-6", tools=[look_up])
'''


def reply(step):
    blocks = [({"type": "text", "text": ""}, [{"type": "text_delta", "text": "Some words. "}] * 5)]
    if step < STEPS - 1:
        arguments = {"type": "input_json_delta", "partial_json": json.dumps({"n": step})}
        blocks.append(({"type": "tool_use", "id": f"t{step}", "name": "look_up", "input": {}}, [arguments]))
    events = [{"type": "message_start", "message": {"usage": {"input_tokens": 500 * (step + 1)}}}]
    for index, (block, deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
    end = {"stop_reason": "tool_use" if len(blocks) == 2 else "end_turn"}
    events += [{"type": "message_delta", "delta": end, "usage": {"output_tokens": 30}}, {"type": "message_stop"}]
    return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events).encode()


async def model(reader, writer):
    try:
        while head := (await reader.readuntil(b"\r\n\r\n")).lower():
            body = await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
            await asyncio.sleep(REPLY_SECONDS)
            data = reply(body.count(b'"tool_result"'))
            writer.write(
                b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nContent-Length: %d\r\n\r\n" % len(data) + data
            )
    except (asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
        writer.close()


async def request(port, path, body=b""):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = f"{'POST' if body else 'GET'} {path} HTTP/1.0\r\nHost: localhost\r\nAuthorization: Bearer t\r\n"
    writer.write(f"{head}Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
    answer = await reader.read()
    writer.close()
    return answer.partition(b"\r\n\r\n")[2]


async def one_run(port):
    """When it began and ended, and the seconds of each step, once its stream is known to be whole."""
    answer = json.loads(await request(port, "/api/runs", b'{"task": "Work."}'))
    assert "id" in answer, answer
    stream = await request(port, f"/api/runs/{answer['id']}/events")
    events = [json.loads(line[6:]) for line in stream.splitlines() if line.startswith(b"data: ") and b'"seq"' in line]
    assert [event["seq"] for event in events] == list(range(1, len(events) + 1)) and events[-1]["status"] == "completed"
    marks = [event for event in events if event["type"] in ("prefix_started", "replied")]
    times = [datetime.fromisoformat(event["time"]).timestamp() for event in marks]
    assert len(times) == STEPS + 1
    return times[0], times[-1], (times[-1] - times[0]) / STEPS


async def measure(port, pids):
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        try:
            await request(port, "/healthz")
            break
        except OSError:
            await asyncio.sleep(0.2)
    *_, alone = await one_run(port)
    before = {name: (family_cpu_seconds(pid), peak_megabytes(pid)) for name, pid in pids.items()}
    runs = await asyncio.wait_for(asyncio.gather(*(one_run(port) for _ in range(RUNS))), 600)
    together = max(sum(began <= moment < ended for began, ended, _ in runs) for moment, _, _ in runs)
    steps = sorted(seconds for *_, seconds in runs)
    print(f"{RUNS} runs of {STEPS} steps, {together} of them at once; every stream was whole")
    mean = statistics.mean(steps)
    print(
        f"a step: {alone:.2f} s alone, {mean:.2f} s together, ratio {mean / alone:.2f}; "
        f"slowest run {steps[-1] / alone:.2f}"
    )
    for name, pid in pids.items():
        cpu, peak = (family_cpu_seconds(pid) - before[name][0]) / (RUNS * STEPS), peak_megabytes(pid)
        grown = (peak - before[name][1]) / RUNS
        print(f"{name}: {cpu * 1000:.2f} ms of CPU a step, {peak:.0f} MB at peak, {grown * 1000:.0f} KB a run")


async def main(held, folder):
    scripted, port, pids = await asyncio.start_server(model, "127.0.0.1", 0, backlog=2048), cluster.free_port(), {}
    (folder / "bench_agent.py").write_text(AGENT)
    os.environ.update(SPRAG_HOME=str(folder / "state"), SPRAG_TOKEN="t", ANTHROPIC_API_KEY="none")
    os.environ["ANTHROPIC_BASE_URL"] = f"http://127.0.0.1:{scripted.sockets[0].getsockname()[1]}"
    commands, shared = {"server": ["serve", "--port", str(port)]}, ["--agent", "bench_agent:agent"]
    commands["server"] += ["--max-queue", str(RUNS)]
    if "--cluster" in sys.argv:
        postgres, temporal = held.enter_context(cluster.Postgres()), held.enter_context(cluster.Temporal())
        os.environ["SPRAG_JOURNAL"], commands["worker"] = postgres.url, ["worker"]
        shared += ["--temporal", temporal.address]
        pids = {
            "PostgreSQL": int((postgres.folder / "data/postmaster.pid").read_text().split()[0]),
            "Temporal": temporal.process.pid,
        }
    commands.get("worker", commands["server"]).extend(["--concurrency", str(RUNS)])
    for name, command in commands.items():
        process = subprocess.Popen(
            [sys.executable, "-m", "sprag", *command, *shared], cwd=folder, stdout=subprocess.DEVNULL
        )
        held.callback(cluster.stop, process)
        pids[name] = process.pid
    await measure(port, pids)
    if "--cluster" in sys.argv:
        import psycopg

        with psycopg.connect(postgres.url) as db:
            [(size, count)] = db.execute("SELECT pg_total_relation_size('sprag.events'), count(*) FROM sprag.events")
        print(f"journal: {count / (RUNS + 1) / STEPS:.1f} events and {size / (RUNS + 1) / STEPS / 1000:.1f} KB a step")


if __name__ == "__main__":
    from sprag.server.service import allow_many_runs

    allow_many_runs()
    with tempfile.TemporaryDirectory() as temporary, ExitStack() as stack:
        asyncio.run(main(stack, Path(temporary)))
