import time

import pytest
from support.sharing import read, shell, write

from sprag import Hook
from sprag.testing import call

READ, WRITE = call("read_file", path="a.py"), call("write_file", path="a.py", content="new\n")
EDIT = call("edit_file", path="a.py", old="x", new="y")


@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        ([READ], []),
        ([WRITE], []),
        ([], []),
        ([READ], [EDIT]),
        ([READ], [call("read_file", path="a.py", limit=1)]),
        ([READ], [shell("echo >> a.py")]),
    ],
)
def test_a_save_that_the_model_has_not_seen_is_not_overwritten(play, workspace, earlier, later):
    write(workspace, {"a.py": "x\n"})

    def save(request):
        time.sleep(0.02)
        write(workspace, {"a.py": "x\nmine\n"})
        return [*later, call("write_file", path="./a.py", content="blind\n")]

    *_, refused, seen, written = play(*earlier, save, READ, WRITE).results
    assert (refused.is_error, "mine" in seen.text, written.is_error) == (True, True, False)


@pytest.mark.parametrize(
    "earlier", [[], [READ], [WRITE], [READ, EDIT], [READ, shell("echo >> a.py")], [shell("echo > a.py")]]
)
def test_the_models_own_changes_are_no_obstacle(play, workspace, earlier):
    write(workspace, {"a.py": "x\n"})
    play(*earlier, call("write_file", path="a.py", content="last\n"))
    assert read(workspace, "a.py") == ["last\n"]


def test_the_model_is_told_when_a_hook_changes_a_file(play, workspace):
    hook = Hook("format", "after_edit", 'sed -i s/new/NEW/ "$@"')
    first, second = play(WRITE, WRITE, hooks=[hook]).results
    assert ("A hook then changed a.py" in first.text, second.is_error) == (True, True)
