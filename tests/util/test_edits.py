import os

import pytest

from sprag.util.edits import rewrite


def test_rewriting_a_file_keeps_its_mode_and_its_links(tmp_path):
    (file := tmp_path / "AGENTS.md").write_text("one")
    file.chmod(0o640)
    (soft := tmp_path / "CLAUDE.md").symlink_to(file.name)
    rewrite(soft, lambda text: f"{text} two")
    (hard := tmp_path / "GEMINI.md").hardlink_to(file)
    rewrite(file, lambda text: f"{text} three")
    assert [it.read_text() for it in (file, soft, hard)] == ["one two three"] * 3
    assert (file.stat().st_mode & 0o777, soft.is_symlink()) == (0o640, True)


@pytest.mark.skipif(os.getuid() == 0, reason="root can write any file")
def test_a_read_only_file_is_not_rewritten(tmp_path):
    (file := tmp_path / "AGENTS.md").write_text("one")
    file.chmod(0o444)
    with pytest.raises(PermissionError):
        rewrite(file, str.upper)
    assert file.read_text() == "one"
