"""The events a second that one database carries from a server, one by one and with group commit.

200 runs record steps as fast as they can. Each step is four events, and waits once until they are durable.
"""

import asyncio
import sys
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path

from gauges import family_cpu_seconds

from sprag.core.events import Notice, RunStarted
from sprag.core.history import Summary
from sprag.journal import open_journal

sys.path.insert(0, str(Path(__file__).parents[1] / "scripts"))
import cluster

RUNS, SECONDS = 200, 5


async def record(journal, id, owner, until):
    summary, event, seq = Summary(id).after(RunStarted(task="Work.")), Notice(text="Some words. " * 50, run=id), 0
    while time.monotonic() < until:
        summary = Summary(**vars(summary) | {"steps": seq // 4})
        for is_durable in (False, False, False, True):
            saving = journal.append(
                event.model_copy(update={"seq": (seq := seq + 1)}), owner, summary, durable=is_durable
            )
        await (saving or asyncio.sleep(0))
    return seq


async def events_a_second(journal, in_batches):
    async with AsyncExitStack() as held:
        ids = [f"{in_batches}-{number}" for number in range(RUNS)]
        owners = {id: held.enter_context(journal.claim(id, in_batches=in_batches)) for id in ids}
        began = time.monotonic()
        counts = await asyncio.gather(*(record(journal, id, owners[id], began + SECONDS) for id in ids))
        seconds = time.monotonic() - began
    assert [len(list(journal.read(id))) for id in ids[:5]] == counts[:5]
    return sum(counts) / seconds


def compare(name, where, server=None):
    rates = []
    for in_batches in (False, True):
        before = server and family_cpu_seconds(server)
        rates.append(rate := asyncio.run(events_a_second(open_journal(where), in_batches)))
        spent = server and (family_cpu_seconds(server) - before) / (rate * SECONDS)
        cost = f", for {spent * 1e6:.0f} µs of the database's CPU each" if server else ""
        print(f"{name}, {'in batches' if in_batches else 'one by one'}: {rate:,.0f} events a second{cost}")
    print(f"{name}: ratio {rates[1] / rates[0]:.1f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder, cluster.Postgres() as postgres:
        compare("SQLite", f"{folder}/journal.db")
        compare("PostgreSQL", postgres.url, int((postgres.folder / "data/postmaster.pid").read_text().split()[0]))
