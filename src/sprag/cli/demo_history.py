"""A made-up project for the demo: instructions, commits, and an agent's transcripts."""

import json
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from sprag.util.git import Git
from sprag.util.programs import trusted_program

FILES = {
    "CLAUDE.md": """# Shop

A small web shop. Prices are worked out in `src/cart.ts`, and tax in `src/tax.ts`.

- Run `pnpm lint` before every commit.
- Use pnpm, not npm.
- Never use `console.log`.
- Prefer small functions.
""",
    "package.json": '{"scripts": {"lint": "eslint src"}}\n',
    "src/cart.ts": "export const total = 0\n",
    "src/tax.ts": "export const rate = 0.2\n",
}
_SESSIONS = 12


def make_history(root: Path) -> Path:
    """Commit the project, move a file, and log in it on purpose. Return the folder of the transcripts."""
    identity = ("-c", "user.name=Demo", "-c", "user.email=demo@example.com")
    git = Git(root, trusted_program("git", root), isolated=True, options=identity)
    began = datetime.now(UTC) - timedelta(days=30)

    def commit(message: str) -> None:
        git.run("add", "--all")
        git.run("commit", "--quiet", f"--message={message}", f"--date={began.isoformat(timespec='seconds')}")

    git.run("init", "--quiet", "--template=")
    commit("Open the shop")
    (root / "src/tax.ts").rename(root / "src/vat.ts")
    commit("Call it VAT")
    for name in ("seed", "migrate"):
        (root / f"src/{name}.ts").write_text(f"console.log('{name}: done')\n")
        commit(f"Add a script to {name} the database")
    (folder := root / ".git/transcripts").mkdir()
    for number in range(_SESSIONS):
        common = {
            "sessionId": f"demo{number}",
            "cwd": str(root),
            "timestamp": str(began + timedelta(days=2 * number + 1)),
        }
        rows = (json.dumps({**common, "uuid": str(index), **row}) for index, row in enumerate(_session(root, number)))
        (folder / f"{number}.jsonl").write_text("\n".join(rows))
    return folder


def _session(root: Path, number: int) -> Iterator[dict[str, Any]]:
    def said(role: str, content: Any) -> dict[str, Any]:
        return {"type": role, "message": {"content": content}}

    calls = [("Edit", {"file_path": f"{root}/src/cart.ts", "old_string": "0", "new_string": "1"})]
    commands = ["pnpm lint", "git commit -am Fix"] if number % 4 else ["git commit -am Fix"]
    if number == 9:
        commands.insert(0, "npm install left-pad")
    yield said("user", "Fix the cart's total.")
    for id, (name, input) in enumerate([*calls, *(("Bash", {"command": command}) for command in commands)]):
        yield said("assistant", [{"type": "tool_use", "id": str(id), "name": name, "input": input}])
        yield said("user", [{"type": "tool_result", "tool_use_id": str(id), "content": "Done."}])
    if number == 7:
        yield said("user", "[Request interrupted by user]")
        yield said("user", "Money is never a float here")
