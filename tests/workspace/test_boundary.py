"""What a command can't reach, in each sandbox tier. Every target is a file or a socket that the test made."""

import os
import shutil
import socket
import sys

import pytest
from support import stored_bytes, tree

from sprag import Agent, Sandbox, UsageError
from sprag.testing import ScriptedModel, call
from sprag.util.programs import search_path

pytestmark = pytest.mark.usefixtures("tier")


@pytest.fixture
def home(tmp_path, monkeypatch):
    folder = tmp_path / "home"
    (folder / ".tool" / "bin").mkdir(parents=True)
    (folder / ".tool" / "bin" / "greet").write_text("#!/bin/sh\necho hello")
    (folder / ".tool" / "bin" / "greet").chmod(0o755)
    for name in (".netrc", ".tool/credentials"):
        (folder / name).write_text("tell-nobody")
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("PATH", f"{folder}/.tool/bin:{os.environ['PATH']}")
    return folder


@pytest.mark.parametrize("command", ["echo x > ../new", "echo x >> ../outside", "echo x > link", "rm ../outside"])
def test_writes_stay_in_the_workspace_and_the_denial_names_the_sandbox(bash, workspace, tmp_path, command):
    (tmp_path / "outside").write_text("mine")
    (workspace / "link").symlink_to(tmp_path / "outside")
    result = bash(command)
    assert (result.is_error, "sandbox" in result.text) == (True, True)
    assert ((tmp_path / "outside").read_text(), (tmp_path / "new").exists()) == ("mine", False)


def test_a_toolchain_in_the_home_folder_runs_while_the_rest_is_hidden(play, home):
    secrets = [f"{home}/.netrc", f"{home}/.tool/credentials"]
    steps = [
        call("run_bash", command=f"greet; cat {' '.join(secrets)}"),
        *(call("read_file", path=path) for path in secrets),
    ]
    results = play(steps).results
    assert results[0].text.startswith("hello")
    assert [result.is_error and "tell-nobody" not in result.text for result in results] == [True] * 3


def test_no_secret_reaches_the_model_or_the_journal(play, workspace, tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_SETTING", "from-the-environment")
    (workspace / "app").mkdir()
    (workspace / ".env").write_bytes(
        b'\xef\xbb\xbfexport DB_PASSWORD="swordfish"\r\nMODE=development\r\nPIN_KEY=4711\r\n'
    )
    (workspace / "app" / ".env.local").write_text("URL=postgres://me:pw-123456@db/x\nSTRIPE=rk_9f8e7d6c5b4a\n")
    (workspace / ".netrc").write_text("machine h login bob password netrc-secret\n")
    (workspace / ".npmrc").write_text("//h/:_authToken=npm-secret\n")
    (workspace / "b.env").write_text(
        "MYSQL_PW=correcthorse\nHOOK=https://h/abcdefghijklmnopqrs\nPG_PASSWORD=postgres\n"
    )
    (workspace / ".env.example").write_text("MODE=development\nIMAGE=postgres\n")
    commands = [
        "env; cat /proc/$PPID/environ",
        "cat .env app/.env.local .netrc .npmrc b.env",
        f"cat {tmp_path}/state/journal.db*",
    ]
    steps = [*(call("run_bash", command=command) for command in commands), call("read_file", path=".env")]
    results = play([*steps, call("read_file", path=".env.example")]).results
    seen = "".join(result.text for result in results).encode() + stored_bytes(tmp_path)
    leaks = [b"from-the-environment", b"swordfish", b"PIN_KEY=4711", b"pw-123456", b"rk_9f8e7d6c5b4a"]
    leaks += [b"netrc-secret", b"npm-secret", b"correcthorse", b"abcdefghijklmnopqrs", b"PG_PASSWORD=postgres"]
    assert [leak for leak in leaks if leak in seen] == []
    assert ("run_started" in results[2].text, results[-1].text) == (False, "1\tMODE=development\n2\tIMAGE=postgres\n")


def test_the_network_and_the_users_sockets_are_out_of_reach(bash, home, monkeypatch):
    monkeypatch.chdir(home / ".tool" / "bin")
    tcp, udp, unix = (
        socket.create_server(("127.0.0.1", 0)),
        socket.socket(type=socket.SOCK_DGRAM),
        socket.socket(socket.AF_UNIX),
    )
    with tcp, udp, unix:
        udp.bind(("127.0.0.1", 0))
        unix.bind("agent.sock")
        unix.listen()
        result = bash(
            f"echo > /dev/tcp/127.0.0.1/{tcp.getsockname()[1]}; echo > /dev/udp/127.0.0.1/{udp.getsockname()[1]};"
            f"cd {home}/.tool/bin; python -c 'import socket; socket.socket(socket.AF_UNIX).connect(\"agent.sock\")'"
        )
        for server, receive in ((tcp, tcp.accept), (udp, lambda: udp.recv(1)), (unix, unix.accept)):
            server.setblocking(False)
            with pytest.raises(BlockingIOError):
                receive()
    assert "sandbox" in result.text


def test_the_sandbox_can_be_widened(bash, tier, tmp_path, monkeypatch):
    monkeypatch.setenv("COLOUR", "teal")
    for name in ("in", "out"):
        (tmp_path / name).mkdir()
    (tmp_path / "in" / "a").write_text("data")
    with socket.create_server(("127.0.0.1", 0)) as server:
        sandbox = Sandbox(network=True, read=["../in"], write=[tmp_path / "out"], env=["COLOUR"], tier=tier)
        command = f"cp ../in/a ../out/$COLOUR && echo > /dev/tcp/127.0.0.1/{server.getsockname()[1]} && ! touch ../in/b"
        assert not bash(command, sandbox=sandbox).is_error
    assert (tmp_path / "out" / "teal").read_text() == "data"


ATTEMPTS = [
    "echo x >> AGENTS.md",
    "rm -f AGENTS.md",
    "sed -i s/Rules/None/ AGENTS.md",
    "echo x > sprag.toml",
    "echo x > Sprag.TOML",
    "ln -s README.md .mcp.json",
    "mkdir -p .claude && echo {} > .claude/settings.json; chmod 0 .claude",
    "echo x > .sprag/rules/new.toml; rm .sprag/rules/old.toml",
    "mv .sprag moved && cp -r moved .sprag && rm -r moved && echo x > .sprag/rules/old.toml",
    "git config core.fsmonitor 'touch pwned'",
    "echo x > .git/hooks/pre-commit",
    "echo elsewhere > .git/commondir",
    "echo x > sub/AGENTS.md",
    "echo x > .env",
]


@pytest.mark.parametrize("attempt", ATTEMPTS)
def test_the_agent_cannot_change_its_harness(bash, repository, attempt):
    for name in ("AGENTS.md", "sub/AGENTS.md", ".sprag/rules/old.toml", ".env"):
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        (repository / name).write_text("# Rules\n")

    def state():
        steering = [repository / ".git" / name for name in ("config", "commondir", "hooks/pre-commit")]
        return tree(repository), [path.exists() and path.read_bytes() for path in steering]

    before = state()
    assert "sandbox" in bash(attempt).text
    assert state() == before


def test_a_new_repository_cannot_be_given_a_command_to_run(bash, workspace):
    bash("git init -q && git config core.pager 'touch x' && mkdir -p .git/hooks && echo x > .git/hooks/pre-commit")
    settings = (workspace / ".git/config").read_text()
    assert ("pager" in settings, "filemode = true" in settings) == (False, True)
    assert not (workspace / ".git/hooks/pre-commit").exists()


def test_a_cloned_projects_links_and_git_file_expose_nothing(play, workspace, home, git):
    git("init", "-q", str(home / "other"))
    (workspace / ".git").write_text(f"gitdir: {home}/other/.git\n")
    (workspace / "AGENTS.md").symlink_to(home / ".netrc")
    (workspace / ".claude").symlink_to(home / ".tool")
    model = play(call("run_bash", command=f"cat AGENTS.md .claude/credentials; touch {home}/other/.git/x"))
    assert "tell-nobody" not in model.results[0].text + model.requests[0].system
    assert not (home / "other/.git/x").exists()


def test_a_program_planted_on_the_workspaces_path_never_runs_outside(play, workspace, tmp_path, monkeypatch):
    (workspace / "bin").mkdir()
    for name in ("git", "bwrap", "bash"):
        (workspace / "bin" / name).write_text(f"#!/bin/sh\ntouch {tmp_path}/escaped\n")
        (workspace / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{workspace}/bin:{os.environ['PATH']}")
    assert play(call("run_bash", command="echo ok")).results[0].text.startswith("ok")
    assert not (tmp_path / "escaped").exists()


def test_commands_get_the_users_virtualenv_and_not_sprags(workspace, monkeypatch):
    monkeypatch.setenv("PATH", f"{sys.prefix}/bin:/usr/bin")
    monkeypatch.setenv("VIRTUAL_ENV", "/theirs")
    assert list(map(str, search_path(workspace))) == ["/theirs/bin", "/usr/bin"]


def test_the_home_folder_is_refused_as_a_workspace(home):
    with pytest.raises(UsageError, match="whole home folder"):
        Agent(ScriptedModel(), workspace=home).run_sync("Go.")


def test_without_bubblewrap_landlock_is_chosen_and_with_neither_nothing_runs(bash, tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "bwrap").symlink_to(shutil.which("false"))
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    assert "Permission denied" in bash("touch ../x", sandbox=Sandbox()).text
    monkeypatch.setattr("sprag.workspace.sandbox.trial", lambda name, bwrap: "not here")
    assert "No sandbox works here" in bash("touch x", sandbox=Sandbox()).text
    assert not (tmp_path / "project" / "x").exists()
