import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import cluster
import pytest
from support import KEY, needed
from support.served import TOKEN, Served
from support.server import PROTOCOLS, Server
from support.sharing import write
from support.web import web_server

from sprag import Agent, Sandbox
from sprag.testing import ScriptedModel, call
from sprag.workspace.sandbox import choose_tier, trial

TIERS = ["bubblewrap", "landlock"] if sys.platform == "linux" else ["sandbox-exec"]

# Started in the background or under nohup, the tests would pass on to each child that it is to ignore these.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """No test can reach a real model, or the state and settings of whoever runs it."""
    for name in list(os.environ):
        if name.upper().endswith("_PROXY") or name.startswith(
            ("ANTHROPIC_", "CLAUDE_", "CODEX_", "OPENAI_", "OLLAMA_", "SPRAG_", "OTEL_", "GIT_", "XDG_")
        ):
            monkeypatch.delenv(name)
    monkeypatch.setenv("RUSTUP_HOME", os.environ.get("RUSTUP_HOME", os.path.expanduser("~/.rustup")))
    monkeypatch.setenv("HOME", str(tmp_path / "nobody-home"))
    monkeypatch.setenv("SPRAG_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("KF_RULE_CACHE_DIR", str(tmp_path.parent / "compiled-patterns"))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    # Commands get the tests' own Python, as they would get a user's active virtualenv.
    monkeypatch.setenv("VIRTUAL_ENV", sys.prefix)
    monkeypatch.setenv("OLLAMA_HOST", "127.0.0.1:1")
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")


@pytest.fixture
def workspace(tmp_path):
    return tmp_path / "project"


@pytest.fixture
def git(workspace):
    def run(*args, cwd=workspace):
        command = ["git", "-c", "user.name=Ada", "-c", "user.email=ada@example.com", *args]
        return subprocess.run(command, cwd=cwd, check=True, capture_output=True, text=True).stdout.strip()

    return run


@pytest.fixture
def repository(workspace, git):
    git("init", "-q", "-b", "main")
    (workspace / "README.md").write_text("A project.\n")
    git("add", ".")
    git("commit", "-qm", "Start")
    return workspace


@pytest.fixture
def server(monkeypatch):
    """A loopback server for all four protocols, which refuses what the real ones refuse."""
    with Server() as running:
        for name, value in running.environment(KEY).items():
            monkeypatch.setenv(name, value)
        yield running
    assert running.rejected == []


@pytest.fixture(params=PROTOCOLS)
def model(request, server):
    return f"{request.param}:{PROTOCOLS[request.param]}"


@pytest.fixture(params=TIERS)
def tier(request, monkeypatch):
    problem = trial(request.param, shutil.which("bwrap"))
    needed(not isinstance(problem, str), f"{request.param} doesn't work here: {problem}")
    monkeypatch.setenv("SPRAG_SANDBOX", request.param)
    return request.param


@pytest.fixture
def untracked(monkeypatch):
    """Take the path of macOS, where the kernel doesn't report writes."""
    chosen = choose_tier("auto", Path.cwd())
    monkeypatch.setattr(chosen, "tracks_writes", False)


@pytest.fixture(params=[*TIERS, "untracked"])
def any_observer(request, monkeypatch):
    if request.param == "untracked":
        request.getfixturevalue("untracked")
    else:
        needed(not isinstance(trial(request.param, shutil.which("bwrap")), str), f"{request.param} doesn't work here")
        monkeypatch.setenv("SPRAG_SANDBOX", request.param)
    return request.param


@pytest.fixture
def commit(git, workspace):
    """Write files and commit them, as the user. It gives the commit."""

    def run(message, **files):
        write(workspace, files)
        git("add", *files)
        git("commit", "-qm", message, "--", *files)
        return git("rev-parse", "HEAD")

    return run


@pytest.fixture
def play(workspace):
    """Run a scripted model's steps in the workspace, to the end, and give back the model."""

    def run(*steps, **options):
        options = {"workspace": workspace, "sandbox": Sandbox(tier=os.environ.get("SPRAG_SANDBOX", "auto")), **options}
        with ScriptedModel(*steps, "Done.", context_window=options.pop("window", None)) as model:
            model.result = Agent(model, **options).run_sync("Work.")
        return model

    return run


@pytest.fixture
def bash(play):
    return lambda command, timeout=60, **options: play(
        call("run_bash", command=command, timeout=timeout), **options
    ).results[0]


@pytest.fixture
def serve(tmp_path, server, monkeypatch):
    """Start `sprag serve`, or another such program, as a process. It gives a client for it."""
    monkeypatch.setenv("SPRAG_MODEL", "openai:gpt-6.2-sol")
    monkeypatch.setenv("SPRAG_TOKEN", TOKEN)
    with ExitStack() as started:
        yield lambda *args, **options: started.enter_context(Served(*args, **options))


@pytest.fixture
def page():
    """A page in real Chromium. It must raise no error, and load nothing from anywhere but loopback."""
    from playwright.sync_api import expect, sync_playwright

    chromium = needed(shutil.which("chromium") or shutil.which("chromium-browser"), "Chromium is not installed")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        page, problems = browser.new_page(viewport={"width": 1100, "height": 800}), []
        page.on("pageerror", problems.append)
        page.on("request", lambda sent: "//127.0.0.1:" in sent.url or problems.append(sent.url))
        expect.set_options(timeout=30_000)
        yield page
    assert problems == []


@pytest.fixture(scope="session")
def postgres():
    needed(cluster.program("pg_ctl"), cluster.REMEDIES["pg_ctl"])
    with cluster.Postgres() as running:
        yield running


@pytest.fixture
def database(postgres):
    """The URL of an empty database."""
    import psycopg

    with psycopg.connect(postgres.url, autocommit=True) as db:
        db.execute(f"CREATE DATABASE {(name := f'test{time.time_ns()}')}")
    return f"{postgres.url.rpartition('/')[0]}/{name}"


@pytest.fixture
def sprag():
    """The real command, in a process of its own."""

    def run(*args, env=None, stdin="", timeout=120, wait=True, **options):
        command = [sys.executable, "-m", "sprag", *map(str, args)]
        options |= {"env": os.environ | (env or {}), "text": True}
        if not wait:
            pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            return subprocess.Popen(command, **pipes, **options)
        return subprocess.run(command, input=stdin, capture_output=True, timeout=timeout, **options)

    return run


@pytest.fixture
def namespaces():
    """For what only bubblewrap can do: a loopback that a run's commands share, and the network by host."""
    chosen = trial("bubblewrap", shutil.which("bwrap"))
    needed(getattr(chosen, "has_namespaces", False), "bubblewrap can't make namespaces here")


@pytest.fixture
def names(monkeypatch):
    """The addresses that names have, for Sprag's proxy. No test asks a real resolver."""
    known, resolve = {}, socket.getaddrinfo

    def look_up(host, *args, **options):
        if str(host).endswith(".test") and host not in known:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return resolve(known.get(host, host), *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    return known


@pytest.fixture
def internet(namespaces, names, monkeypatch):
    """The user's own proxy, which answers for every host."""
    with web_server() as proxy:
        monkeypatch.setenv("all_proxy", f"http://me:proxy-password@127.0.0.1:{proxy.port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1,direct.test")
        yield proxy


@pytest.fixture
def home(tmp_path):
    (folder := tmp_path / "nobody-home").mkdir(exist_ok=True)
    return folder
