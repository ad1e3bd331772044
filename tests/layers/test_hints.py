"""A command that fails, or quietly does nothing, is answered with what would mend it."""

import pytest

from sprag.testing import call


@pytest.fixture(autouse=True)
def files(workspace):
    for name, text in {"job.py": "print(1)\n", "a b.sh": "echo 1\n", "data/app.ini": "[app]\nport = 80\n"}.items():
        (workspace / name).parent.mkdir(exist_ok=True)
        (workspace / name).write_text(text)


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("./job.py", "python3 ./job.py"),
        ("job.py", "python3 job.py"),
        ("'./a b.sh'", "bash './a b.sh'"),
        ("echo x > docs/new/a.txt", "mkdir -p docs/new &&"),
        ("touch ./docs/a.txt", "mkdir -p ./docs &&"),
        ("cp job.py old/job.py", "mkdir -p old &&"),
        ("mv job.py old/job.py", "mkdir -p old &&"),
    ],
)
def test_a_slip_gets_its_remedy_and_the_sandbox_is_not_blamed(tier, bash, command, advice):
    text = bash(command).text
    assert (advice in text, "sandbox" in text) == (True, False)


@pytest.mark.parametrize(
    "command", ["./missing.py", "./bin/tool", "cat < docs/a.txt", "mv docs/a.txt b", "cd data && job.py", "echo > /x/y"]
)
def test_no_remedy_is_offered_that_would_not_help(bash, command):
    result = bash(command)
    assert (result.is_error, "mkdir" in result.text, "Call run_bash" in result.text) == (True, False, False)


def test_a_sed_that_matched_nothing_says_so_with_the_nearest_text(bash):
    missed, hit = (bash(f"sed -i.bak 's/{old}/port = 90/' data/app.ini").text for old in ("port=80", "port = 80"))
    assert "left data/app.ini exactly as it was. The nearest text is at line 2:\nport = 80" in missed
    assert ("as it was" in hit, "Changed data/app.ini" in hit) == (False, True)


def test_the_nearest_text_never_comes_from_a_file_that_the_sandbox_hides(bash, tmp_path):
    (tmp_path / "private.txt").write_text("pin = 4711\n")
    assert "4711" not in bash("sed -i.bak 's/pin=1/x/' ../private.txt; true").text


def test_a_command_says_which_files_it_changed(bash):
    assert bash("mv job.py task.py; echo >> data/app.ini").text.endswith(
        "[exit code 0]\nCreated task.py. Changed data/app.ini. Deleted job.py."
    )


@pytest.mark.parametrize(
    ("path", "meant"), [("/home/user/data/app.ini", "./data/app.ini"), ("/home/user/new.txt", "./new.txt")]
)
def test_an_invented_path_is_answered_with_the_one_that_it_may_have_meant(play, path, meant):
    assert play(call("read_file", path=path)).results[0].text.endswith(f"such as {meant}")
