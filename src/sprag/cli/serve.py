"""The commands for production: a server, a worker, and moving the journal."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from sprag.cli import options
from sprag.cli.terminal import say
from sprag.util.text import counted

if TYPE_CHECKING:
    from sprag.agent import Agent

_agent = click.option(
    "--agent", "agent_name", metavar="MODULE:NAME", help="Your own agent or workflow, not the project's."
)
_concurrency = click.option(
    "--concurrency", type=click.IntRange(min=1), help="Runs at once. Default: 32, or 1000 with no workspace."
)
_queue = click.option(
    "--queue", metavar="NAME", help="The task queue, which servers and workers must agree on. Default: sprag."
)


@contextmanager
def _extra(name: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise click.UsageError(
            f"This needs Sprag's `{name}` extra, which is not installed ({error.name} is missing)."
        ) from None


def _prepare(agent_name: str | None, temporal: str | None, overrides: dict[str, Any]) -> "Agent | None":
    from sprag.journal import SqliteJournal
    from sprag.workers.worker import import_agent

    if agent_name and any(overrides.values()):
        raise click.UsageError("With --agent, set the model and the limits on the agent itself.")
    agent = import_agent(agent_name) if agent_name else None
    if temporal and isinstance(agent.journal if agent else options.the_journal(), SqliteJournal):
        raise click.UsageError("A cluster needs a shared journal. Set SPRAG_JOURNAL=postgresql://...")
    return agent


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True)
@click.option("--port", type=click.IntRange(0, 65535), default=8765, show_default=True)
@click.option("--allow-host", "hosts", multiple=True, metavar="NAME", help="A further name that it may be reached by.")
@_agent
@_concurrency
@click.option(
    "--max-queue", type=click.IntRange(min=1), default=1000, show_default=True, help="Beyond this, answer 429."
)
@click.option("--temporal", metavar="HOST:PORT", help="Hand the runs to a cluster's workers.")
@_queue
@options.overrides
def serve(
    host: str,
    port: int,
    hosts: tuple[str, ...],
    agent_name: str | None,
    concurrency: int | None,
    max_queue: int,
    temporal: str | None,
    queue: str | None,
    **overrides: Any,
) -> None:
    """Serve the HTTP API and the dashboard. The token is SPRAG_TOKEN, or is made up and printed."""
    import asyncio
    from contextlib import suppress

    from sprag.cli.foreground import introduce
    from sprag.project import Options

    with _extra("server"):
        from sprag.server import Service, bind, serve
    agent = _prepare(agent_name, temporal, overrides)
    if temporal:
        with _extra("cluster"):
            from sprag.workers.temporal import connect
        asyncio.run(connect(temporal))
    service = Service(
        agent,
        hosts=[*hosts, host],
        concurrency=concurrency,
        max_queue=max_queue,
        temporal=temporal,
        queue=queue,
        options=Options(**overrides),
    )
    if agent is None and not temporal:
        introduce(service.serving.runs.agent, options.find_project())
    listener, url = bind(host, port)
    if os.environ.get("SPRAG_TOKEN"):
        say(f"Serving at {url}/ with the token in SPRAG_TOKEN.")
    else:
        say(f"Serving at {url}/#token={service.token}\nToken: {service.token}")
    with suppress(KeyboardInterrupt):
        sys.exit(0 if serve(service, service.app(), listener) else 1)


@click.command()
@click.option("--temporal", required=True, metavar="HOST:PORT")
@_agent
@_concurrency
@_queue
@options.overrides
def worker(temporal: str, agent_name: str | None, concurrency: int | None, queue: str | None, **overrides: Any) -> None:
    """Carry out a cluster's runs. SIGTERM hands those in progress to other workers."""
    import asyncio
    import signal

    from sprag.journal import SqlJournal
    from sprag.project import Options
    from sprag.workers.worker import AgentSource, Worker, default_concurrency

    with _extra("cluster"):
        from sprag.server.service import allow_many_runs
        from sprag.workers.temporal import connect, work_for
    agent = _prepare(agent_name, temporal, overrides)
    journal = agent.journal if agent else options.the_journal()
    assert isinstance(journal, SqlJournal)
    source = AgentSource(journal, agent, Options(**overrides))
    slots = concurrency or default_concurrency(source())

    async def work() -> None:
        client, stop = await connect(temporal), asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        say(f"Working for {temporal}, on up to {counted(slots, 'run')} at once.")
        await work_for(client, queue or "sprag", Worker(journal, source.for_run), slots, stop)

    allow_many_runs()
    asyncio.run(work())


@click.command("copy-journal")
@click.argument("url", required=False)
@click.option(
    "--from", "source", type=click.Path(exists=True, dir_okay=False), help="Default: the journal in SPRAG_HOME."
)
def copy_journal(url: str | None, source: str | None) -> None:
    """Copy the embedded journal into PostgreSQL, at URL or SPRAG_JOURNAL. It can be repeated, and deletes nothing."""
    from sprag.journal import SqliteJournal, open_journal

    if isinstance(target := open_journal(url), SqliteJournal):
        raise click.UsageError("Give a postgresql:// URL, or set SPRAG_JOURNAL to one.")
    say(f"Copied {counted(SqliteJournal(source).copy_to(target), 'event')} to the {target.location}.")


COMMANDS = [serve, worker, copy_journal]
