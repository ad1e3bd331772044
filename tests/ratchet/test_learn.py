import json
from xml.etree import ElementTree

import pytest
from support import KEY, tree
from support.routing import BAD, GOOD, LINE, RULE
from support.server import use
from support.sharing import write

SLIPS = {
    "write_file": [use("write_file", path="new.py", content=BAD)],
    "edit_file": [use("edit_file", path="old.py", old="\n", new="\nlegacy_route_math.go()\n")],
    "heredoc": [use("run_bash", command=f"cat > new.py <<'EOF'\n{BAD}EOF")],
    "sed": [use("run_bash", command="sed -i '$a legacy_route_math.go()' old.py")],
    "subagent": [use("delegate", task="Write it."), use("run_bash", command=f"echo '{BAD}' > new.py"), "I couldn't."],
}


def draft(**fields):
    rule = {"step": 2, "id": "no-legacy", "incident": "It used the old library.", "rule": LINE, "files": "*.py"}
    return json.dumps(rule | {"adds": r"\blegacy_route_math\b", "block": [BAD], "allow": [GOOD]} | fields)


def test_the_story(mistake, sprag, server):
    server.script(draft(adds="never_written"), draft(adds="import"), draft())
    done = sprag("learn", "last", "it used the deprecated routing library", "--yes")
    assert (done.returncode, "1 hit in 2 calls" in done.stdout) == (0, True)
    assert ("would not have caught" in server.last, "blocks what it should allow" in server.last) == (True, True)

    for tool, slip in SLIPS.items():
        before = tree(mistake)
        server.script(*slip, use("write_file", path="fixed.py", content=GOOD), "Done.")
        assert sprag("run", f"Slip by {tool}.").returncode == 0
        assert LINE in server.requests[-1]["instructions"]
        assert any("breaks the rule" in body.decode() for body in server.bodies[-3:])
        (mistake / "fixed.py").unlink()
        assert tree(mistake) == before

    [rule] = json.loads(sprag("rules", "--json").stdout)["rules"]
    assert (rule["firings"], rule["age_days"], 10 < rule["tokens"] < 30) == (5, 0, True)
    hits = json.loads(sprag("backtest", "--json").stdout)["hits"]
    assert [hit["tool"] for hit in hits] == [
        "write_file",
        "write_file",
        "edit_file",
        "run_bash",
        "run_bash",
        "run_bash",
    ]
    server.script(*SLIPS["write_file"], "Done.")
    sprag("run", "Go.", "--without", "no-legacy")
    assert (LINE in server.last, (mistake / "new.py").exists()) == (False, True)


@pytest.mark.parametrize(
    "edit",
    [("legacy_route_math\\b'", "legacy_route_maths'"), ('"*.py"', '"*.js"'), ("\\blegacy_route_math\\b'", "import'")],
)
def test_weakening_or_widening_the_guard_fails_the_check(learned, sprag, edit):
    assert sprag("check", "--strict").returncode == 0
    path = learned / ".sprag/rules/no-legacy.toml"
    path.write_text(path.read_text().replace(*edit))
    assert sprag("check", "--junit", "out/report.xml").returncode == 1
    assert ElementTree.parse(learned / "out/report.xml").find("testcase/failure") is not None


def test_a_guard_deleted_with_its_examples_still_fails_the_check(learned, sprag):
    path = learned / ".sprag/rules/no-legacy.toml"
    path.write_text(path.read_text().partition("[guard]")[0])
    assert "lost its guard" in sprag("check").stdout


def test_check_reports_a_swollen_file_a_stray_marker_and_orders_with_no_rule(learned, sprag):
    with (learned / "AGENTS.md").open("a") as file:
        file.write("- Always be nice.\n- Gone. <!-- sprag:gone -->\n- The code is in src/.\n" + "\n" * 60)
    done = sprag("check", "--json")
    warnings = {
        found["name"]: found["detail"] for found in json.loads(done.stdout)["checks"] if found["status"] == "warning"
    }
    assert (done.returncode, list(warnings), ": 3. " in warnings["no rule"]) == (
        0,
        ["length", "marker", "no rule"],
        True,
    )


@pytest.mark.parametrize(
    ("args", "code", "cause"),
    [
        (["--id", "x", "--rule", "No.", "--adds", "unrelated", "--yes"], 1, "would not have caught"),
        ([*RULE, "--step", "1", "--yes"], 1, "doesn't fire on step 1"),
        ([*RULE, "--allow", BAD, "--yes"], 1, "blocks what it should allow"),
        (RULE, 2, "--yes"),
        (["--id", "../x", "--rule", "No.", "--yes"], 2, "can't be an id"),
        (["--id", "hooks", "--rule", "No.", "--yes"], 2, "name of a layer"),
        (["--id", "x", "--rule", "No. -->", "--yes"], 2, "one line"),
    ],
)
def test_what_is_refused_saves_nothing(mistake, sprag, args, code, cause):
    before = tree(mistake)
    done = sprag("learn", "last", *args)
    assert (done.returncode, cause in done.stderr, tree(mistake)) == (code, True, before)


@pytest.mark.parametrize("original", [b"\xef\xbb\xbf# Notes\r\n\r\n  text  \r\n", b"No final newline", b""])
def test_the_rest_of_the_file_stays_byte_for_byte_through_learning_and_retiring(mistake, sprag, original):
    (mistake / "AGENTS.md").write_bytes(original)
    sprag("learn", "last", *RULE, "--yes")
    added = (mistake / "AGENTS.md").read_bytes().removeprefix(original)
    assert (added.strip().decode(), b"\r" in added) == (f"- {LINE} <!-- sprag:no-legacy -->", b"\r" in original)
    sprag("rules", "retire", "no-legacy")
    assert ((mistake / "AGENTS.md").read_bytes(), sprag("check", "--strict").returncode) == (original, 0)
    sprag("rules", "retire", "no-legacy", "--guard")
    assert [path.parent.name for path in mistake.glob(".sprag/*/*")] == ["cases"]


def test_other_kinds_of_guard_a_line_alone_and_a_case_alone(mistake, sprag):
    lessons = [
        ["--id", "a", "--rule", "No cat.", "--command", r"^cat\b", "--allow", "ls", "--keep"],
        ["--id", "b", "--rule", "No logs.", "--protects", "*.txt"],
        [
            "--id",
            "c",
            "--rule",
            "No legacy.",
            "--files",
            "*.py",
            "--run",
            '! grep legacy "$@"',
            "--on",
            "after_edit",
            "--allow",
            GOOD,
        ],
        ["--id", "d", "--rule", "Think first."],
        ["--id", "e", "--case-only", "--check", "test -f opt.py"],
    ]
    assert [sprag("learn", "last", *lesson, "--yes").stderr for lesson in lessons] == [""] * 5
    assert sprag("check", "--strict").returncode == 0
    assert [sorted(path.stem for path in mistake.glob(f".sprag/{kind}/*")) for kind in ("rules", "cases")] == [
        [*"abcd"],
        [*"abcde"],
    ]
    assert "safety rule" in sprag("rules", "retire", "a").stderr
    path = mistake / ".sprag/rules/c.toml"
    path.write_text(path.read_text().replace("grep legacy", "grep nothing"))
    assert sprag("check").returncode == 1


def test_a_case_is_small_holds_no_secret_and_works_in_a_teammates_clone(
    sprag, server, repository, git, tmp_path, monkeypatch
):
    monkeypatch.setenv("SPRAG_MODEL", "openai:m")
    token = "ghp_" + "a1" * 18
    (repository / "big.txt").write_text("committed\n" * 50_000)
    git("add", ".")
    git("commit", "-qm", "Big")
    files = {
        "README.md": "Uncommitted.\n",
        "diary.txt": "private",
        "private-by-name.txt": "",
        "local.yaml": "private",
        ".git/info/exclude": "local.yaml",
        ".env": "DB_KEY=hunter2hunter2",
        "conf.py": f"T = '{token}'\nK = {KEY}\npassword: Xk29vLq8mP\n",
    }
    for name, text in files.items():
        (repository / name).write_text(text)
    looking = use(
        "run_bash",
        command=f"cat conf.py {repository}/README.md; ls diary.txt; wc local.yaml; echo hunter2hunter2 > made.txt",
    )
    server.script(looking, use("write_file", path="opt.py", content=BAD), "Done.")
    sprag("run", "Write the optimizer.")
    check = "grep Uncommitted README.md && ls conf.py big.txt && ! ls diary.txt && ! ls made.txt && grep v2 opt.py"
    listed = sprag("learn", "last", *RULE, "--check", check, "--yes").stdout
    assert "Its patches hold: README.md, conf.py, made.txt" in listed

    stored = b"".join(path.read_bytes() for path in repository.glob(".sprag/cases/*/*"))
    assert len(stored) < 5000
    assert [text for text in (token, KEY, "Xk29", "hunter2", "private", str(tmp_path)) if text.encode() in stored] == []

    git("add", ".sprag", "AGENTS.md")
    git("commit", "-qm", "Learn")
    for name, depth, passed in (("full", [], 1), ("shallow", ["--depth", "1"], 0)):
        git("clone", "-q", "-c", "core.autocrlf=true", *depth, f"file://{repository}", str(tmp_path / name))
        there = {"cwd": tmp_path / name, "env": {"SPRAG_HOME": str(tmp_path / f"{name}-state")}}
        server.steps[:] = [use("write_file", path="opt.py", content=GOOD), "Done."]
        [report] = json.loads(sprag("eval", "--trials", "1", "--json", **there).stdout)["setups"]
        checked = sprag("check", **there)
        assert (report["passed"], checked.returncode, "not in this clone" in checked.stdout) == (passed, 0, not passed)
    assert "not in this clone" in report["cases"][0]["skipped"]


def test_a_rule_is_read_however_it_was_saved_and_a_mistyped_one_is_named(learned, sprag):
    path = learned / ".sprag/rules/no-legacy.toml"
    text = path.read_text()
    path.unlink()
    messy = text.replace("[guard]", "[Guard]").replace("adds =", "ADDS =").replace("\n", "\r\n\r\n")
    path.with_name("No-Legacy.TOML").write_bytes(b"\xef\xbb\xbf" + messy.encode())
    assert sprag("check", "--strict").returncode == 0
    path.with_name("No-Legacy.TOML").write_text(text.replace("adds =", "add ="))
    done = sprag("run", "Go.")
    assert (done.returncode, "No-Legacy.TOML: guard.add: there is no such setting" in done.stderr) == (2, True)
    path.with_name("No-Legacy.TOML").write_text("\n")
    done = sprag("check")
    assert (done.returncode, "No-Legacy.TOML: it is empty" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    "reading", ["cat local.py data/*", "cd data; head people.csv; cat ../local.py", "grep -rh e . --exclude-dir=.git"]
)
def test_a_case_holds_nothing_that_was_read_from_an_ignored_file(sprag, server, repository, commit, reading):
    commit("Ignore", **{".gitignore": "local.py\ndata/\n"})
    write(repository, {"local.py": "DB = 'Tr0ub4dore'\n", "data/people.csv": "Wilhelmine,078-05-1120\n"})
    server.script(
        [use("run_bash", command=reading), use("run_bash", command="cat README.md")],
        use("write_file", path="notes.txt", content="Wilhelmine has 078-05-1120.\n"),
        use("write_file", path="opt.py", content=BAD),
        "Done.",
    )
    sprag("run", "Write the optimizer.", "--model", "openai:gpt-6.2-sol")
    assert sprag("learn", "last", *RULE, "--yes").returncode == 0
    case = "".join(path.read_text() for path in (repository / ".sprag").rglob("*") if path.is_file())
    assert [word for word in ("Tr0ub4dore", "Wilhelmine", "078-05", "A project.") if word in case] == ["A project."]


def test_a_copy_of_an_ignored_file_is_left_out_and_the_models_own_code_is_not(sprag, server, repository, commit):
    commit("Ignore", **{".gitignore": "*.log\ndata/\n"})
    write(repository, {"data/people.csv": "Wilhelmine,078-05-1120\n"})
    server.script(
        use("write_file", path="cart.py", content="def cart_total(line_items): missing_name\ncart_total(1)\n"),
        use("run_bash", command="python3 cart.py > run.log 2>&1; tail run.log; head data/people.csv > fixture.csv"),
        use("run_bash", command="python3 -c \"print(open('data/people.csv').read().upper())\""),
        use("write_file", path="opt.py", content=BAD),
        "Done.",
    )
    sprag("run", "Write the optimizer.", "--model", "openai:gpt-6.2-sol")
    assert sprag("learn", "last", *RULE, "--yes").returncode == 0
    case = "".join(path.read_text() for path in (repository / ".sprag").rglob("*") if path.is_file())
    assert ("wilhelmine" in case.lower(), "078-05" in case, "+def cart_total(line_items)" in case) == (
        False,
        False,
        True,
    )
