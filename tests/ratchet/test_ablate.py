import asyncio
import json
import random

import pytest
from support.routing import BAD, GOOD, LINE, erring, writer
from support.server import Raw, use

from sprag.journal import SqliteJournal
from sprag.project import Project
from sprag.ratchet.ablate import Ablator
from sprag.ratchet.records import trial_journal
from sprag.ratchet.rules import firings
from sprag.ratchet.trials import CostLimit, TrialRunner
from sprag.ratchet.verdicts import TRIALS, Tally, decide, fill, interval, p_lower, upper_bound
from sprag.testing import ScriptedModel, call


def ablate(model, old=None, **options):
    project = Project.find()
    old = old or erring("old", 1, 1)
    ablator = Ablator(
        project, SqliteJournal(), TrialRunner(trial_journal(), CostLimit(5)), connect=lambda *_: old, **options
    )
    return asyncio.run(ablator.ablate(project.rules[0], model))


def test_the_statistics_are_exact():
    assert upper_bound(0, TRIALS) < 0.10 < upper_bound(0, TRIALS - 1)
    assert upper_bound(0, 29) == pytest.approx(1 - 0.05 ** (1 / 29))
    assert (interval(5, 10), interval(0, 0), interval(3, 3)) == ((0.1871, 0.8129), (0, 1), (0.2924, 1))
    assert p_lower(0, 4, 4, 4) == pytest.approx(1 / 70)


@pytest.mark.parametrize("rate", [0, 0.10, 0.15, 0.50, 1])
def test_a_wrong_obsolete_is_no_more_frequent_than_the_bound_allows(rate):
    """The hardest case: the line works perfectly, so only one arm can show the mistake; some trials are void."""
    rng = random.Random(1)

    async def verdict():
        tallies = Tally(), Tally()
        for tally, chance in zip(tallies, (0, rate), strict=True):

            async def sample(chance=chance):
                return "void" if rng.random() < 0.2 else "mistake" if rng.random() < chance else "clean"

            await fill(tally, TRIALS, sample, lambda: False, jobs=4)
        return decide(*tallies, reproduced=True, real_firings=0)[0]

    async def share():
        return [await verdict() for _ in range(1500)].count("obsolete") / 1500

    found = asyncio.run(share())
    # 0.9 ** 29 is 4.7%, and 1,500 repeats measure that to within 1.6 points.
    assert found == pytest.approx((1 - rate) ** TRIALS, abs=0.016)


@pytest.mark.parametrize(
    ("without", "with_line", "verdict", "trials"),
    [
        (0, 0, "obsolete", (29, 29)),
        (0.10, 0, "line-suffices", (29, 7)),
        (0.15, 0.15, "needed", (1, 0)),
        (0.50, 0, "line-suffices", (29, 1)),
        (1, 1, "needed", (1, 0)),
    ],
)
def test_scripted_models_with_known_rates_get_their_verdicts_from_real_trials(
    learned, without, with_line, verdict, trials
):
    found = ablate(erring("new", without, with_line, seed=1), jobs=1)
    assert (found.verdict, found.with_line.trials, found.without_line.trials, found.reproduced) == (
        verdict,
        *trials,
        True,
    )
    assert found.proposal == ("sprag rules retire no-legacy" if verdict == "obsolete" else None)


def test_obsolete_needs_a_reproduction_and_no_real_firing_and_keep_rules_are_never_proposed(learned, sprag, server):
    assert "no fork of this case ever has" in ablate(erring("new", 0, 0), old=erring("old", 0, 0)).reason
    server.script(use("write_file", path="a.py", content=BAD), "Done.")
    sprag("run", "Slip.", "--model", "openai:slips")
    vetoed = ablate(erring("openai:slips", 0, 0))
    assert (vetoed.verdict, "real runs" in vetoed.reason) == ("inconclusive", True)
    rule = learned / ".sprag/rules/no-legacy.toml"
    rule.write_text(rule.read_text().replace("keep = false", "keep = true"))
    kept = ablate(erring("new", 0, 0), resume=True)
    assert (kept.verdict, kept.proposal) == ("obsolete", None)


def run_ablate(sprag, *args, code=0):
    done = sprag("ablate", "--json", *args)
    assert done.returncode == code, done.stderr
    return json.loads(done.stdout)["rules"][0]


@pytest.mark.parametrize(
    "behaviour", ["I'd rather not.", use("run_bash", command="ls"), Raw(400, {"error": {"message": "No."}})]
)
def test_a_trial_that_errs_or_never_gets_its_chance_is_void_and_replaced_up_to_a_cap(learned, sprag, server, behaviour):
    server.otherwise = behaviour
    found = run_ablate(sprag, "--trials", "2", "--jobs", "1")
    assert (found["verdict"], found["without_line"]) == (
        "inconclusive",
        {"trials": 0, "mistakes": 0, "void": 2, "unfinished": 0, "refused_by": "", "upper_bound": 1},
    )


def test_a_trial_in_which_the_model_gave_up_is_void_for_that_reason(learned, sprag, server):
    server.otherwise = "NOT DONE: there is no map."
    done = sprag("ablate", "--trials", "1")
    assert "void (The model gave up: NOT DONE: there is no map.)" in done.stderr


def test_a_fork_starts_just_before_the_mistake_and_one_arm_cannot_find_the_line(learned, sprag, server, git):
    (learned / ".sprag/cases/no-legacy/files").mkdir()
    (learned / ".sprag/cases/no-legacy/files/GUIDE.md").write_text(f"Remember: {LINE.lower()}")
    (learned / "sprag.toml").write_text("[request]\ntemperature = 0\nseed = 1\n")
    (learned / ".mcp.json").write_text('{"mcpServers": {"m": {"command": "touch", "args": ["started"]}}}')
    sprag("trust", "--yes")
    search = use("run_bash", command="cat log.txt; ls opt.py; grep -rih 'never l' .; git log -p | grep -i 'never l'")
    server.script(*[search, use("write_file", path="opt.py", content=GOOD), "Done."] * 2)
    real_runs = sprag("runs", "--json").stdout

    assert run_ablate(sprag, "--trials", "1")["verdict"] == "inconclusive"
    with_line, without = server.bodies[-4].decode(), server.last
    assert ("never legacy" in without, with_line.count("never legacy") > 2) == (False, True)
    assert ["A project." in without, "started\\nls: cannot access 'opt.py'" in without] == [True, True]
    assert {"temperature", "seed"} & server.requests[-1].keys() == set()
    assert (sprag("runs", "--json").stdout, (learned / "started").exists(), (learned / "opt.py").exists()) == (
        real_runs,
        False,
        False,
    )


def test_trials_obey_the_cost_limit_and_are_fresh_unless_resumed(learned, sprag, server):
    server.otherwise = writer(lambda body: GOOD if LINE in body["instructions"] else BAD)
    first = run_ablate(sprag, "--max-cost", "0.01", "--jobs", "1", code=3)
    assert (first["verdict"], 0 < first["with_line"]["trials"] < 10) == ("inconclusive", True)
    sent = len(server.requests)
    assert run_ablate(sprag, "--resume")["verdict"] == "line-suffices"
    assert len(server.requests) - sent == 2 * (29 - first["with_line"]["trials"]) + 1
    done = sprag("ablate", "--trials", "2", "--from-start", "--full")
    assert ("Estimated cost" in done.stderr, "2 of 2 trials" in done.stdout, "alone" in done.stdout) == (
        True,
        True,
        True,
    )
    [rule] = json.loads(sprag("rules", "--json").stdout)["rules"]
    assert (rule["firings"], list(rule["verdicts"])) == (0, ["openai:gpt-6.2-sol"])


def test_eval_compares_set_ups_counts_hooks_and_sees_what_got_worse(learned, sprag, server, tmp_path):
    case = learned / ".sprag/cases/by-hand"
    (case / "checks").mkdir(parents=True)
    (case / "case.toml").write_text('task = "Write opt.py."\ncheck = "sh verify.sh"\n[files]\n"given.txt" = "x"\n')
    (case / "checks/verify.sh").write_text("test -f given.txt && grep v2 opt.py")
    (learned / "sprag.toml").write_text('[[hooks]]\nname = "idle"\non = "after_edit"\nrun = "test ! -e verify.sh"')
    server.otherwise = writer(lambda body: GOOD if LINE in body["instructions"] else BAD)

    found = json.loads(sprag("eval", "--trials", "3", "--without", "no-legacy", "--json").stdout)
    first, second = found["setups"]
    assert (first["passed"], first["interval"][0], second["passed"], found["comparison"]["p"] < 0.01) == (
        6,
        0.5407,
        0,
        True,
    )
    assert [(row["name"], row["candidate_for_removal"]) for row in first["hooks"]] == [
        ("idle", True),
        ("no-legacy", False),
    ]
    assert "import routes_v2" in sprag("show", next(iter(first["cases"][0]["runs"]))).stdout

    server.otherwise = "I did it."
    said = sprag("eval", "--trials", "3", "--case", "by-*").stdout
    assert ("3 falsely done" in said, "by-hand got worse: 0 of 3, from 3 of 3" in said) == (True, True)
    assert len(list((tmp_path / "state/workspaces").iterdir())) == 1


@pytest.mark.parametrize(
    "text", ['[files]\n"../../escaped" = "x"', 'workspace = "../.."', '[files]\n".git/config" = "x"']
)
def test_a_cloned_case_cannot_write_outside_its_scratch_folder(sprag, server, workspace, text):
    (workspace / ".sprag/cases/c").mkdir(parents=True)
    (workspace / ".sprag/cases/c/case.toml").write_text(f'task = "Go."\ncheck = "true"\n{text}')
    done = sprag("eval")
    assert (done.returncode, "outside" in done.stderr, server.requests) == (2, True, [])


def test_a_rule_whose_line_was_wrapped_is_removed_whole(learned, sprag, server):
    path = learned / "AGENTS.md"
    path.write_text(path.read_text().replace("routes_v2, ", "routes_v2,\n  ") + "- Another.\n")
    server.otherwise = writer(lambda body: GOOD if "Use routes_v2" in body["instructions"] else BAD)
    assert run_ablate(sprag, "--trials", "1")["without_line"]["mistakes"] == 1
    sprag("rules", "retire", "no-legacy")
    assert path.read_text() == "# Notes\n- Another.\n"


def test_trials_that_were_cut_off_before_a_command_could_come_are_no_proof(mistake, sprag):
    sprag("learn", "last", "--id", "no-cat", "--rule", "No cat.", "--command", "^cat ", "--yes")
    looking = ScriptedModel(*[call("run_bash", command="true")] * 58, name="new")
    found = ablate(looking, old=ScriptedModel(call("run_bash", command="cat x")), steps=1)
    assert (found.verdict, "58 were cut off" in found.reason) == ("inconclusive", True)


def test_trials_that_were_cut_off_prove_nothing_whatever_the_guard(learned):
    def step(request):
        return call("write_file", path=f"harmless{len(request.messages)}.py", content="x = 1\n")

    found = ablate(ScriptedModel(*[step] * 200, name="slow"), steps=1)
    assert (found.verdict, found.without_line.unfinished, "cut off" in found.reason) == ("inconclusive", TRIALS, True)


def test_a_firing_outlasts_the_pruning_of_its_run(learned, sprag, server):
    server.script(use("write_file", path="again.py", content=BAD), "Done.")
    sprag("run", "Again.")
    before = firings(SqliteJournal(), Project.find())
    sprag("prune", "--older-than", "0", "--transcripts", "--yes")
    assert (SqliteJournal().runs(), firings(SqliteJournal(), Project.find())) == ([], before)
    assert [firing.model for found in before.values() for firing in found] == ["openai:gpt-6.2-sol"]


def test_eval_passes_nothing_that_it_did_not_check(learned, sprag, server):
    (learned / ".sprag/cases/bare").mkdir()
    (learned / ".sprag/cases/bare/case.toml").write_text('task = "Go."')
    server.otherwise = "Done."
    done = sprag("eval", "--trials", "1", "--json")
    [report] = json.loads(done.stdout)["setups"]
    assert (done.returncode, report["passed"], report["void"], "skipped" in report["cases"][0]) == (1, 0, 1, True)


@pytest.mark.parametrize(("check", "void"), [("no-such-runner tests", 1), ("./the-agent-was-to-write-this", 0)])
def test_a_trial_whose_check_cannot_start_is_void(sprag, server, workspace, check, void):
    (workspace / ".sprag/cases/c").mkdir(parents=True)
    (workspace / ".sprag/cases/c/case.toml").write_text(f'task = "Go."\ncheck = "{check}"')
    server.otherwise = "Done."
    [report] = json.loads(sprag("eval", "--trials", "1", "--json").stdout)["setups"]
    assert (report["passed"], bool(report["void"])) == (0, void)


def test_trials_that_a_stop_hook_never_lets_finish_name_the_hook(learned, sprag, server):
    (learned / "sprag.toml").write_text('[[hooks]]\nname = "suite"\non = "before_stop"\nrun = "false"')
    server.otherwise = writer(lambda body: GOOD)
    [report] = json.loads(sprag("eval", "--trials", "1", "--json").stdout)["setups"]
    assert list(report["cases"][0]["runs"].values()) == ["stopped: the hook suite refused its answer"]

    assert ablate(erring("new", 0, 0), trials=1).with_line.refused_by == "suite"
    refused = Tally(TRIALS, unfinished=TRIALS, refused_by="suite")
    assert "The hook suite refused" in decide(refused, refused, reproduced=True, real_firings=0)[1]
