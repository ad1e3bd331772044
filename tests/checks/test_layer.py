"""No choice or order of layers can hide an effect from a check."""

from dataclasses import dataclass
from itertools import permutations

import pytest
from support import events_of

from sprag import Agent, Guard, Hook, UsageError, default_layers
from sprag.checks.check import Ask, Check, Comment, Rewrite
from sprag.checks.guard_check import GuardCheck
from sprag.checks.layer import Checks
from sprag.journal import SqliteJournal
from sprag.testing import ScriptedModel, call

EDIT = call("run_bash", command="echo 'import legacy' > a.py; echo fine > b.txt")
LINT = Hook("lint", "after_edit", 'echo linted "$@"; false')
LEGACY = Guard("no-legacy", adds="legacy")


def recorded(model, kind):
    return [event for event in SqliteJournal().read(model.result.id) if event.type == kind]


def test_without_checkpoints_a_shell_edit_still_meets_hooks_and_guards(play, workspace):
    [result] = play(EDIT, hooks=[LINT], guards=[LEGACY], without=["checkpoints"]).results
    assert ("linted ./a.py ./b.txt" in result.text, (workspace / "a.py").exists()) == (True, False)


def test_without_checkpoints_none_is_taken_that_no_check_needs(play):
    model = play(EDIT, hooks=[Hook("tests", "before_stop", "true")], without=["checkpoints"])
    assert (recorded(model, "checkpoint_taken"), len(recorded(model, "hook_ran"))) == ([], 1)


@pytest.mark.parametrize("layers", list(permutations([Checks(), Checks([LINT]), Checks([GuardCheck(LEGACY)])])))
def test_the_order_of_layers_makes_no_difference(play, workspace, layers):
    [result] = play(EDIT, layers=layers).results
    assert (result.text.count("linted"), [path.name for path in workspace.iterdir()]) == (1, ["b.txt"])


def test_a_run_guard_needs_nothing_but_its_own_check(play, workspace):
    guard = Guard("no-legacy", "Use v2.", run='! grep legacy "$@"', on="after_edit")
    [result] = play(EDIT, layers=[Checks([GuardCheck(guard)], checkpoints=False)]).results
    assert ("Use v2." in result.text, list(workspace.iterdir())) == (True, [])


def test_what_several_checks_refuse_is_reverted_once(play, workspace):
    hook = Hook("lint", "after_edit", "echo formatted >> a.py; false", rollback=True)
    model = play(EDIT, hooks=[hook], guards=[LEGACY, Guard("frozen", protects="*.txt")])
    assert [event.cause for event in recorded(model, "files_changed")] == ["run_bash", "hook", "rollback"]
    assert (model.results[0].changed, list(workspace.iterdir())) == ((), [])


@pytest.mark.parametrize(
    ("without", "said"),
    [("hooks", ["guard"]), ("lint", ["guard"]), ("guards", ["hook"]), ("no-legacy", ["hook"]), ("checks", [])],
)
def test_checks_are_left_out_by_kind_or_by_name(play, without, said):
    [result] = play(EDIT, hooks=[LINT], guards=[LEGACY], without=[without]).results
    assert [kind for kind, words in (("hook", "linted"), ("guard", "breaks the rule")) if words in result.text] == said


def test_an_unknown_name_is_refused_with_those_that_exist():
    with pytest.raises(UsageError, match="claude_hooks, hooks, guards, approvals, checkpoints"):
        Agent(ScriptedModel(), without=["hook"])


@dataclass(frozen=True)
class Fixed(Check):
    kind = "fixed"
    point: str
    verdict: object

    @property
    def points(self):
        return [self.point]

    async def judge(self, run, point, effect):
        return [self.verdict]


def test_a_call_is_rewritten_before_it_is_judged_and_all_reasons_make_one_question(workspace):
    [usual] = [layer for layer in default_layers() if layer.name == "checks"]
    own = [Fixed("before_tool", Ask("it is late")), Fixed("after_tool", Comment("Noted."))]
    checks = Checks([*own, *usual.checks, Fixed("rewrite", Rewrite({"command": "echo no; git push"}))])
    model = ScriptedModel(call("run_bash", command="ls"), "Done.")
    agent = Agent(model, workspace=workspace, layers=[checks], person=lambda asked: True)
    [asked] = events_of(agent, agent.run_sync("Go.").id, "asked")
    assert asked.text == "it is late, and `git push` can't be undone"
    assert (model.results[0].text.startswith("no\n"), model.results[0].text.endswith("Noted.")) == (True, True)
