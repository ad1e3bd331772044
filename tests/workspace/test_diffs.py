import os
import random
import subprocess

import pytest
from support import tree

from sprag.core.effects import Entry
from sprag.workspace.apply import apply
from sprag.workspace.diffs import patch
from sprag.workspace.tree import blob_id, changes_between

NAMES = ["a", "b c", "d/é", 'q"\\\n', "-x", os.fsdecode(b"\xff"), "tab\t", "end "]
LINES = [b"", b"a\n", b"b\r\n", b"-- x\n", b"\xff\n", b"\\ No newline\n", b"last"]


class InMemory(dict):
    def contents(self, entries):
        return [self[entry.blob] if entry else b"" for entry in entries]

    def random_tree(self, rng):
        files = {}
        for name in rng.sample(NAMES, 6):
            data = (
                b"\0" + rng.randbytes(200) if rng.random() < 0.2 else b"".join(rng.choices(LINES, k=rng.randint(0, 5)))
            )
            self[blob_id(data)] = data
            files[name] = Entry(rng.choice([0o100644, 0o100755]), blob_id(data))
        return files


@pytest.mark.parametrize("seed", range(40))
def test_git_applies_a_patch_exactly(workspace, git, seed):
    rng, blobs = random.Random(seed), InMemory()
    before, after = blobs.random_tree(rng), blobs.random_tree(rng)
    git("init", "-q")
    apply(workspace, changes_between({}, before), blobs)
    command = ["git", "apply", "--unidiff-zero", "--whitespace=nowarn"]
    subprocess.run(command, input=patch(blobs, changes_between(before, after)), check=True, umask=0o022)
    assert tree(workspace) == {name: (blobs[entry.blob], entry.mode) for name, entry in after.items()}
