import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support import KEY, stored_bytes
from support.other_agents import add_rule, claude, claude_rows, codex, gemini
from support.server import use
from support.sharing import write

from sprag.checks.guard import Guard, Hit
from sprag.core.effects import Effect, FileEffect
from sprag.project import Project
from sprag.ratchet.adopt import drafts_by_pattern, proofs_by_pattern
from sprag.ratchet.instructions import rule_lines

EDIT, LINT, COMMIT = ("edit", "a.py", "new"), ("run", "make lint", 0), ("run", "git commit -am x", 0)
RULE = "- Run `make lint` before every commit.\n"


def audit(sprag, *args):
    done = sprag("audit", "--json", *args)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def counts(found):
    return {rule["id"]: (rule["chances"], rule["breaks"]) for rule in found["rules"]}


@pytest.mark.parametrize("agent", [claude, codex, gemini])
def test_each_agents_sessions_are_found_and_counted_and_nothing_is_written(
    sprag, repository, commit, git, agent, tmp_path
):
    commit("Rules", **{"CLAUDE.md": RULE, "sub/a.py": "old\n"})
    git("worktree", "add", "-q", str(tmp_path / "other"))
    (sibling := repository.with_name(f"{repository.name}-2")).mkdir()
    agent(
        Path.home(), repository, "Go.", EDIT, LINT, COMMIT, EDIT, ("run", "make lint", 2), COMMIT, COMMIT, session="a"
    )
    agent(Path.home(), repository / "sub", "Go.", LINT, EDIT, COMMIT, ("run", "git push up", 1), session="b")
    agent(Path.home(), tmp_path / "other", "Go.", EDIT, ("run", "make lint | tail", 0), COMMIT, session="c")
    agent(Path.home(), sibling, "Go.", EDIT, COMMIT, session="d")
    found = audit(sprag)
    assert (counts(found), found["tokens"], git("status", "--porcelain", "--ignored")) == (
        {"lint-before-commit": (4, 2)},
        len(RULE) // 4,
        "",
    )
    assert {it["evidence"].split()[-2] for it in found["rules"][0]["sessions"]["examples"]} == {"a.py", "sub/a.py"}
    assert [(it["runs"], it["example"].removeprefix("Output: ")) for it in found["failures"]] == [
        (2, "fatal: no such remote")
    ]
    assert audit(sprag) == found


def test_counting_starts_when_the_line_was_written_and_follows_a_growing_transcript(sprag, repository, commit):
    commit("Rules", **{"CLAUDE.md": RULE})
    claude(Path.home(), repository, "Go.", EDIT, COMMIT, session="old", time="2001-01-01T00:00:00Z")
    assert counts(audit(sprag)) == {"lint-before-commit": (0, 0)}
    assert "Only `sprag ablate`" in sprag("audit").stdout
    claude(Path.home(), repository, "Go on.", EDIT, COMMIT, session="old")
    assert counts(audit(sprag)) == {"lint-before-commit": (1, 1)}


def test_a_subagents_lint_counts_and_a_scratch_repositorys_commit_does_not(sprag, repository, commit):
    commit("Rules", **{"CLAUDE.md": RULE})
    aside = [
        {"type": "progress", "data": {"type": "agent_progress", "message": row}}
        for row in claude_rows(repository, LINT, session="x")
    ]
    claude(
        Path.home(),
        repository,
        "Go.",
        EDIT,
        ("run", f"cd /tmp/try && git commit -m x; cd {repository}", 0),
        *aside,
        COMMIT,
    )
    assert counts(audit(sprag)) == {"lint-before-commit": (1, 0)}


def test_each_correction_has_a_learn_command_that_works_and_the_page_is_inert(sprag, repository, tmp_path):
    queued = {
        "type": "attachment",
        "attachment": {"type": "queued_command", "prompt": f"<script>{KEY}</script>\x1b[2J"},
    }
    refusal = ("refuse", "pip install x", "Don't use $(pip)")
    claude(
        Path.home(),
        repository,
        "Go.",
        EDIT,
        queued,
        refusal,
        EDIT,
        "[Request interrupted by user]",
        "Stop that",
        ("answer",),
        "Next task",
    )
    found = {it["how"]: it for it in audit(sprag, "--html", tmp_path / "a.html")["corrections"]}
    assert (list(found), found["interrupted"]["said"]) == (["spoke up", "refused", "interrupted"], "Stop that")
    page, shown = (tmp_path / "a.html").read_text(), sprag("audit").stdout
    assert (
        "<script" in page,
        "&lt;script" in page,
        "\x1b" in shown,
        KEY.encode() in stored_bytes(tmp_path / "state") + page.encode(),
    ) == (False, True, False, False)
    command = shlex.split(found["refused"]["learn"])
    done = sprag(*command[1:], "--id", "uv", "--rule", "Use uv.", "--command", "^pip ", "--yes")
    assert (done.returncode, command[-1], "step 2" in done.stdout) == (0, "Don't use $(pip)", True), done.stderr


def test_a_nested_files_guard_holds_for_its_folder_and_an_unreadable_one_is_passed_over(repository, commit, git):
    write(repository, {"web/AGENTS.md": "Never use `any`. Use pnpm only.\n", "old/x": ""})
    (repository / "old/AGENTS.md").write_bytes(b"caf\xe9")
    git("add", ".")
    project = Project.find()
    [draft] = drafts_by_pattern(project, list(rule_lines(project)))
    assert draft.guard["files"] == ["/web/**/*.ts", "/web/**/*.tsx"]


def test_sprags_own_runs_are_audited(sprag, server, repository):
    server.script(use("write_file", path="a.py", content="x\n"), "Done.")
    sprag("run", "Work.", "--model", "openai:gpt-6.2-sol")
    add_rule(repository, "requires = 'pytest'")
    assert counts(audit(sprag)) == {"r": (1, 1)}


@pytest.mark.parametrize("command", ["audit", "adopt --yes", "backtest --git", "check --staged"])
def test_a_repository_that_git_refuses_is_an_error_and_not_a_clean_history(sprag, repository, command):
    add_rule(repository, "adds = 'print'")
    write(repository, {"AGENTS.md": "Never use `noqa`."})
    done = sprag(*command.split(), env={"GIT_TEST_ASSUME_DIFFERENT_OWNER": "1"})
    assert (done.returncode != 0, "dubious ownership" in done.stderr) == (True, True)


def test_an_empty_git_folder_is_no_history(sprag, workspace):
    (workspace / ".git").mkdir()
    add_rule(workspace, "adds = 'print'")
    assert counts(audit(sprag)) == {"r": (0, 0)}


def test_rules_are_adopted_from_inside_a_sandbox_that_can_write_only_the_project(sprag, repository, namespaces):
    write(repository, {"AGENTS.md": "Never use `noqa`."})
    assert sprag("audit").returncode == 0
    confined = ["bwrap", "--dev-bind", "/", "/", "--ro-bind", state := os.environ["SPRAG_HOME"], state]
    done = subprocess.run([*confined, sys.executable, "-m", "sprag", "adopt", "--yes"], capture_output=True, text=True)
    assert (done.returncode, "Sprag's own runs are left out" in done.stderr) == (0, True)
    assert (repository / ".sprag/rules/no-noqa.toml").is_file()


def refusal(id, evidence):
    return Guard(id, "Mind the rule.", command="x").explain([Hit(evidence)])


@pytest.mark.parametrize("agent", [claude, codex])
def test_what_a_guard_refused_is_a_break_and_no_failure_and_the_next_try_is_a_chance(sprag, repository, agent):
    add_rule(repository, "adds = 'print'", "quiet")
    add_rule(repository, "requires = 'make lint'\nbefore = '^git commit'", "lint")
    add_rule(repository, "changes_with = 'NEWS'\nfiles = '*.py'", "news")
    steps = [
        ("blocked", ("edit", "a.py", "print(1)"), refusal("quiet", "a.py: print(1)")),
        EDIT,
        ("blocked", COMMIT, refusal("lint", "No matching command has passed since a.py changed.")),
        *(LINT, COMMIT, ("answer",)),
        ("sent back", f"{refusal('news', 'a.py changed.')}\n{refusal('quiet', 'Counted already.')}"),
        *(("answer",), ("sent back", refusal("news", "a.py changed."))),
        *(("edit", "NEWS", "Better."), ("answer",)),
        f"What did this mean? {refusal('news', 'a.py changed.')}",
    ]
    for session in "ab":
        agent(Path.home(), repository, "Go.", *steps, session=session)
    found = audit(sprag)
    assert (counts(found), found["failures"]) == ({"quiet": (6, 2), "lint": (4, 2), "news": (4, 2)}, [])


@pytest.mark.parametrize("agent", [claude, codex])
def test_what_the_hook_found_after_a_call_is_one_break(sprag, repository, agent):
    add_rule(repository, "adds = 'print'")
    add_rule(repository, "command = '^git push'", "push")
    words = refusal("r", "a.py: print(1)")
    by_a_script = [("run", "sh bad.sh", 0), ("told", words), ("answer",), ("sent back", words), EDIT]
    in_plain_sight = [("run", "echo print > b.py; false", 1), ("told", words)]
    ending_elsewhere = [("run", "sh bad.sh; cd /tmp/other && git push", 0), ("told", words)]
    agent(Path.home(), repository, "Go.", *by_a_script, *in_plain_sight, *ending_elsewhere)
    assert counts(audit(sprag)) == {"r": (4, 3), "push": (2, 0)}


def test_an_edit_that_sprag_itself_refused_is_a_break(sprag, server, repository):
    add_rule(repository, "adds = 'print'")
    server.script(use("write_file", path="a.py", content="print(1)\n"))
    server.otherwise = "Done."
    sprag("run", "Work.", "--model", "openai:gpt-6.2-sol")
    assert counts(audit(sprag)) == {"r": (1, 1)}


def test_only_paths_and_scripts_that_are_really_gone_are_reported(sprag, repository, commit, git):
    commit(
        "Files",
        **{
            "src/old.py": "",
            "src/deep/kept.py": "",
            "package.json": '{"scripts": {"lint": "x"}}',
            "Makefile": "a b: c\n",
            ".gitignore": "src/local.py\n",
        },
    )
    git("rm", "-q", "src/old.py"), git("commit", "-qm", "Remove")
    lines = [
        "See `old.py`.",
        "See `src/gone.py`.",
        "Run `npm run test` and `make c`.",
        "See `deep/kept.py`, `src/local.py` and `os.path`.",
    ]
    lines += ["Run `npm run lint` and `make b`.", "Create `src/thing.py`, or `src/<name>.py`, from `origin/main`."]
    write(repository, {"AGENTS.md": "".join(f"- {line}\n" for line in lines)})
    assert [(it["line"], it["name"]) for it in audit(sprag)["stale"]] == [
        (1, "old.py"),
        (2, "src/gone.py"),
        (3, "npm run test"),
        (3, "make c"),
    ]


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        (
            "- **Always** run `ruff check .` and `uv run pytest` before committing.",
            ["check-before-commit", "pytest-before-commit"],
        ),
        (
            "## Before every commit\n\n```sh\nmise run fmt  # tidy\nmise run lint\n```",
            ["fmt-before-commit", "lint-before-commit"],
        ),
        ("Before pushing:\n\n1. `cargo clippy`\n2. Think", ["clippy-before-push"]),
        ("Run `go test ./...` after making changes.", ["test-before-stop"]),
        ("Use `uv` instead of `pip`.", ["use-uv"]),
        ("Use pnpm only.", ["use-pnpm"]),
        ("Never run `npm run dev` unless asked.", ["no-npm-run-dev"]),
        ("Do not edit `api/generated/` by hand.", ["leave-api-generated"]),
        ("Never use `any`; use `unknown`.", ["no-any"]),
        ("Never force push.\nNever use `--no-verify`.", ["no-force-push", "no-skipping-hooks"]),
        ("Don't commit unless I ask you to.", ["ask-before-commit"]),
        ("Do not add new dependencies without approval.", ["ask-before-dependency"]),
        ("Commits: follow Conventional Commits.", ["conventional-commits"]),
        ("Always update `CHANGELOG.md`.", ["update-changelog"]),
        ("Any change under `src/` needs an entry in `HISTORY.rst`.", ["update-changelog"]),
        ("Always update the history.", []),
        ("Never edit `LICENSE.txt` or `PKG-INFO`.", ["leave-license-txt"]),
        ("Never change `DEBUG`.", []),
        ("Never change `config.py` or `main`.", []),
        ("Never add `# type: ignore` comments; fix the types instead.", ["no-type-ignore"]),
        ("Use uv, not pip, to install things.", ["use-uv"]),
        ("Do not edit `LICENSE`.", ["leave-license"]),
        ("No `print()` calls in `src/`.", ["no-print"]),
        ("No bare `except:` clauses. Never use wildcard imports.", ["no-bare-except", "no-wildcard-imports"]),
        ("Any change under `src/` needs an entry in `CHANGELOG.rst`.", ["update-changelog"]),
        ("Never skip the hooks with `git commit --no-verify`.", ["no-skipping-hooks"]),
        ("Don't use `print()` in library code.", []),
        ("No `print()` is needed there.", []),
        ("Do not edit `Profile`.", []),
        ("Never edit `schema.sql` - run `make migrate` instead.", []),
        ("Don't run `cargo test`; pass `-p` with the crate name instead.", []),
        ("Never use `any`; if you can, use `unknown` instead.", []),
        ("Never use pip to install packages globally. Don't use pip to install torch.", []),
        ("Never use `print()` in async code in `src/`.", []),
        ("No `any`. Tests may use it.", []),
        ("No wildcard imports. `__init__.py` files are exempt.", []),
        ("Never use `print()`. No bare `except:`.", ["no-print", "no-bare-except"]),
        ("Run `make lint` before committing if you changed C files.", []),
        ("Run `make lint` or `make check` before committing.", []),
        ("## When releasing\n\n- Run `make docs` before committing.", []),
        ("Never run `go test`; use `go test -race`.", []),
        ("Never use `console.log` in production code.", []),
        ("Never use `git add -A`; use `git add --all .`.", []),
        ("Never use `any`. Tests are an exception.", []),
        ("Never force push to main.", []),
        ("## Don't\n\n- Use pip, not uv", []),
        ("## Old rules\n\n- Never run `make build`.", []),
        ("Run `tox` and `ruff check` before pushing.", ["tox-before-push", "check-before-push"]),
        ("Never push directly to main. Do not add Co-Authored-By lines.", ["no-push-to-main", "no-co-authors"]),
        ("Prefer Conventional Commits where possible.", []),
        ("Use Conventional Commits for PR titles.", []),
        ("```\nNever force push.\n```", []),
    ],
)
def test_patterns_draft_for_lines_with_one_reading_and_for_no_others(workspace, text, ids):
    write(workspace, {"AGENTS.md": text, "CHANGELOG.md": "", "CHANGELOG.rst": "", "HISTORY.rst": ""})
    project = Project.find()
    assert [draft.id for draft in drafts_by_pattern(project, list(rule_lines(project)))] == ids


def guards_drafted_in(folder, files):
    write(folder, files)
    project = Project.find()
    return [proof.guard for proof in proofs_by_pattern(project, list(rule_lines(project)))]


@pytest.mark.parametrize(
    ("named", "present", "satisfying"),
    [
        ("the changelog", ["HISTORY.rst"], ["HISTORY.rst"]),
        ("the changelog", ["docs/NEWS"], ["docs/NEWS"]),
        ("the changelog", ["RELEASES.md"], None),
        ("`NEWS.md`", ["CHANGELOG.md"], None),
        ("`NEWS.md`", ["CHANGELOG.md", "NEWS.md"], ["NEWS.md"]),
    ],
)
@pytest.mark.parametrize("place", ["workspace", "repository"])
def test_a_changelog_is_required_only_if_the_guard_knows_the_projects(request, place, named, present, satisfying):
    files = {"AGENTS.md": f"Always update {named}.", **dict.fromkeys(present, "")}
    guards = guards_drafted_in(request.getfixturevalue(place), files)
    assert [list(filter(guard.is_companion, present)) for guard in guards] == ([satisfying] if satisfying else [])


@pytest.mark.parametrize(("glob", "is_saved"), [("NEWS", False), ("notes/*.md", False), ("news.d/*.md", True)])
def test_a_draft_that_asks_for_a_file_that_has_no_place_is_not_saved(sprag, repository, tmp_path, glob, is_saved):
    write(repository, {"AGENTS.md": "Note each change.", "news.d/.gitkeep": ""})
    draft = {"file": "AGENTS.md", "line": 1, "id": "news", "guard": {"changes_with": glob, "files": "*.py"}}
    (tmp_path / "d.json").write_text(json.dumps([draft | {"block": ["a.py"]}]))
    said = sprag("adopt", "--drafts", tmp_path / "d.json", "--yes").stdout
    assert ("No file of the project matches" in said, (repository / ".sprag").exists()) == (not is_saved, is_saved)


@pytest.mark.parametrize(
    ("command", "asks"),
    [
        ("pip install --no-index requests", True),
        ("python3 -m pip install 'requests[socks]>=2'", True),
        (".venv/bin/pip install requests", True),
        ("uv pip install -U requests", True),
        ("pipenv install requests", True),
        ("pip install Django", True),
        ("pip install requests -c constraints.txt", True),
        ("pip install -r requirements.txt . requests", True),
        ("pip install -i https://mirror.test/simple requests", True),
        ("pip install -q -r requirements.txt", False),
        ("pip install -Ur requirements.txt", False),
        ("pip install --upgrade pip", False),
        ("pip install --target build .", False),
        ("pip install -e packages/core", False),
        ("pip install '.[dev]'", False),
        ("pipenv install --dev", False),
    ],
)
def test_the_guard_on_dependencies_asks_before_a_named_package_is_installed(workspace, command, asks):
    [guard] = guards_drafted_in(workspace, {"AGENTS.md": "Don't add dependencies without asking."})
    assert bool(guard.hits(Effect(command=command))) == asks


def test_a_line_that_names_a_folder_holds_only_there_and_only_for_code(workspace):
    [guard] = guards_drafted_in(workspace, {"AGENTS.md": "Don't use `print()` in library code under `src/`."})
    lines = ["    print(x)", "    >>> print(x)", "# print(x)", "say('print(x)')", "self.print(x)", "def print(x):"]
    files = [FileEffect(path, None, "\n".join(lines)) for path in ("src/app/a.py", "scripts/a.py")]
    assert [hit.evidence for hit in guard.hits(Effect().with_files(files))] == ["src/app/a.py: print(x)"]


@pytest.mark.parametrize(
    ("command", "is_by_hand"),
    [
        ("python3 - <<EOF\nopen('api/a.py', 'w')\nEOF", True),
        ("python3.12 -c 'write()'", True),
        ("node -e 'write()'", True),
        ("python3 generate.py", False),
        ("python3 -m generate", False),
    ],
)
def test_a_script_that_is_typed_in_is_no_generator(workspace, command, is_by_hand):
    [guard] = guards_drafted_in(workspace, {"AGENTS.md": "Never edit `api/` by hand."})
    effect = Effect("run_bash", command=command).with_files([FileEffect("api/a.py", "old", "new")])
    assert bool(guard.hits(effect)) == is_by_hand


@pytest.mark.parametrize(
    ("name", "start", "end"), [("CLAUDE.md", "", "\n"), ("agents.md", "\ufeff", "\r\n"), ("GEMINI.md", "", "")]
)
def test_an_adopted_line_gains_only_its_markers_once(sprag, repository, name, start, end):
    line = "- Run `make fmt` and `make lint`\n  before every commit.".replace("\n", end or "\n")
    (repository / name).write_bytes(f"{start}The code is in src/.{end or chr(10)}{line}{end}".encode())
    assert (sprag("adopt").returncode, (repository / ".sprag").exists()) == (0, False)
    for _ in range(2):
        assert sprag("adopt", "--yes").returncode == 0
    markers = " <!-- sprag:fmt-before-commit --> <!-- sprag:lint-before-commit -->"
    assert (
        repository / name
    ).read_bytes().decode() == f"{start}The code is in src/.{end or chr(10)}{line}{markers}{end}"
    assert sprag("check", "--strict").returncode == 0
    sprag("rules", "retire", "fmt-before-commit", "--guard")
    assert (repository / name).read_bytes().decode().endswith(f"{line} <!-- sprag:lint-before-commit -->{end}")


def test_drafts_are_proved_by_examples_their_line_and_the_accepted_commits(sprag, repository, commit, tmp_path):
    commit("Rules", **{"AGENTS.md": "- Don't print.\n- Use `pnpm add` to add packages.\n- No `eval`.\n"})
    for number in range(3):
        commit("Report", **{f"{number}.py": "print(1)\n"})
    listed = json.loads(sprag("adopt", "--list", "--json").stdout)["lines"]
    assert [(it["file"], it["line"]) for it in listed] == [("AGENTS.md", number) for number in (1, 2, 3)]
    drafts = [
        {"line": 1, "id": "no-print", "guard": {"adds": r"print\("}, "block": ["print(2)"]},
        {"line": 2, "id": "pnpm", "guard": {"command": "npm add"}, "block": ["npm add x"]},
        {
            "line": 3,
            "id": "no-eval",
            "guard": {"adds": r"eval\(", "files": "*.py"},
            "block": ["eval(x)"],
            "case": {"task": "Compute it."},
        },
        {"line": 3, "id": "misses", "guard": {"adds": "exec"}, "block": ["eval(x)"]},
        {"line": 3, "id": "unshown", "guard": {"adds": "exec"}},
        {"line": 9, "id": "nowhere", "guard": {"adds": "exec"}, "block": ["exec"]},
        {"line": 3, "id": "../out", "guard": {"adds": "exec"}, "block": ["exec"]},
    ]
    (tmp_path / "d.json").write_text(json.dumps([{"file": "AGENTS.md", **it} for it in drafts]))
    found = json.loads(sprag("adopt", "--drafts", tmp_path / "d.json", "--yes", "--json").stdout)
    assert [it["status"] for it in found["drafts"]] == ["contradicted", "refused", "proved", *["refused"] * 4]
    assert (found["drafts"][0]["commits"]["breaks"], "itself recommends" in found["drafts"][1]["problem"]) == (3, True)
    assert [path.name for path in (repository / ".sprag/rules").iterdir()] == ["no-eval.toml"]
    assert "made_up = true" in (repository / ".sprag/cases/no-eval/case.toml").read_text()


def test_a_model_drafts_the_other_lines_and_hears_of_its_errors(sprag, server, repository):
    write(repository, {"AGENTS.md": "- Use pnpm only.\n- Never call eval.\n"})
    draft = {"file": "AGENTS.md", "line": 2, "id": "no-eval", "guard": {"adds": "exec"}, "block": ["eval(x)"]}
    server.script(*(json.dumps({"drafts": [it]}) for it in (draft, draft | {"guard": {"adds": "eval"}})))
    done = sprag("adopt", "--model", "openai:gpt-6.2-sol", "--yes", "--json")
    assert (json.loads(done.stdout)["saved"], "lets through" in server.last, "pnpm" in server.last) == (
        ["use-pnpm", "no-eval"],
        True,
        False,
    )
