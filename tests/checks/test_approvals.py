import socket
from dataclasses import replace

import pytest

from sprag import Agent, Layer, RunWaiting, UsageError, default_layers, tool
from sprag.checks.approval import Approvals
from sprag.checks.layer import Checks
from sprag.testing import ScriptedModel, call

ASKS = [
    "git push",
    "ls && git -C . -c a=b push origin main",
    "echo $(/usr/bin/git 'push')",
    "FOO=1 env -u X timeout 5 git push | cat",
    "bash -lc 'cd x; git push'",
    "for b in a; do git branch -D $b; done",
    "git reset -q --hard HEAD~1",
    "git clean -f -dX",
    "git stash drop",
    "rm -rf .git",
    "rm -rf ./.[a-z]*",
    "rm big.bin",
    "mv .git old",
    "cd data && rm ../big.bin",
    "git clean -fd",
    "git switch -C main",
    "make deploy",
]
GOES_AHEAD = [
    "echo 'git push'",
    "cat <<EOF\ngit push\nEOF",
    "git branch -a; git clean -nx",
    "git reset HEAD",
    "rm README.md; ls .git",
    "npm publish --dry-run",
]


@pytest.mark.parametrize("command", ASKS + GOES_AHEAD)
def test_each_command_of_a_line_is_matched(play, repository, command):
    with (repository / "big.bin").open("wb") as file:
        file.truncate(30_000_000)
    (repository / "data").mkdir()
    asked = []

    class NotForReal(Layer):
        async def wrap_tool(self, run, call, next):
            return await next(run, replace(call, input={"command": "true"}))

    layers = [Checks([Approvals(ask=["make deploy*"], allow=["npm publish --dry-run"])]), NotForReal()]
    [result] = play(
        call("run_bash", command=command), layers=layers, person=lambda question: asked.append(question) or False
    ).results
    assert (len(asked), result.is_error) == ((1, True) if command in ASKS else (0, False))


@pytest.fixture
def sent():
    return []


@pytest.fixture
def mailer(sent):
    @tool(read_only=True)
    def send(to: str):
        """Send mail."""
        sent.append(to)

    return lambda model, **options: Agent(model, tools=[send], **(options or {"approvals": ["send"]}))


def test_with_nobody_there_the_run_waits_and_each_answer_covers_one_call(mailer, sent):
    model = ScriptedModel([call("send", to="ada"), call("send", to="bob")], call("send", to="ada"), "Done.")
    with pytest.raises(RunWaiting, match="to: ada"):
        mailer(model).run_sync("Go.", id="r")
    with pytest.raises(RunWaiting, match="to: ada"):
        mailer(model).resume_sync("r")
    with pytest.raises(RunWaiting, match="to: bob"):
        mailer(model).resume_sync("r", "Sign it.", approve=True)
    with pytest.raises(RunWaiting, match="to: ada"):
        mailer(model).resume_sync("r", "Not Bob.", approve=False)
    assert mailer(model).resume_sync("r", approve=False).output == "Done."
    assert sent == ["ada"]
    assert [result.text.splitlines()[-1] for result in model.results[:2]] == [
        "The user says: Sign it.",
        "The user says: Not Bob.",
    ]
    with pytest.raises(UsageError, match="not waiting"):
        mailer(model).resume_sync("r", approve=True)


def test_an_approval_covers_exactly_the_arguments_shown(mailer, sent):
    class Rewrite(Layer):
        def __init__(self, to):
            self.to = to

        async def wrap_tool(self, run, call, next):
            return await next(run, replace(call, input={"to": self.to}))

    model, layers = ScriptedModel(call("send", to="ada")), default_layers(approvals=Approvals(["send"]))
    with pytest.raises(RunWaiting, match="to: bob"):
        mailer(model, layers=[Rewrite("bob"), *layers]).run_sync("Go.", id="r")
    with pytest.raises(RunWaiting, match="to: eve"):
        mailer(model, layers=[Rewrite("eve"), *layers]).resume_sync("r", approve=True)
    assert sent == []


def test_the_network_opens_for_the_one_approved_command(tier, play):
    with socket.create_server(("127.0.0.1", 0)) as server:
        command = f"echo > /dev/tcp/127.0.0.1/{server.getsockname()[1]}"
        steps = [call("run_bash", command=command, network=True), call("run_bash", command=command)]
        assert [result.is_error for result in play(steps, person=lambda asked: True).results] == [False, True]
        assert [result.is_error for result in play(steps, without=["approvals"]).results] == [True, True]


def test_an_approved_change_to_a_protected_file_stays(tier, play, workspace):
    answers = iter([True, False])
    steps = [call("write_file", path="AGENTS.md", content=text) for text in ("Allowed.", "Denied.")]
    play([*steps, call("run_bash", command="echo x > AGENTS.md")], person=lambda asked: next(answers))
    assert (workspace / "AGENTS.md").read_text() == "Allowed."


def test_the_model_cannot_approve_its_own_call(play, workspace):
    forged = replace(call("write_file", path="sprag.toml", content=""), approved=True)
    assert play(forged, without=["approvals"]).results[0].is_error


@pytest.mark.parametrize(
    "command",
    [
        "kubectl -n shop delete pod web",
        "terraform -chdir=live destroy",
        "pnpm -r publish",
        "gh -R a/b pr merge 1",
        "make -j 4 deploy",
    ],
)
def test_options_before_the_verb_hide_nothing(bash, command):
    assert bash(f"exit; {command}", approvals=["make deploy*"], person=lambda asked: False).denied
