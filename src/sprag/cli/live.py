"""Progress on a terminal: replies as Markdown while they stream, and a diff for each edit."""

from pathlib import Path

from sprag.cli.progress import Progress
from sprag.cli.terminal import inert, say, show_diff
from sprag.core import events
from sprag.core.effects import to_files
from sprag.workspace.checkpoints import objects_of
from sprag.workspace.diffs import diffs

_MOST_DIFF_LINES = 40
_MOST_DIFFS = 5


def show_markdown(text: str) -> None:
    """Render Markdown with HTML off, so that `List<int>` stays visible. A link shows where it leads."""
    from markdown_it import MarkdownIt
    from rich.console import Console
    from rich.markdown import Markdown

    markdown = Markdown("", hyperlinks=False, code_theme="ansi_dark")
    markdown.parsed = MarkdownIt(options_update={"html": False}).enable(["strikethrough", "table"]).parse(inert(text))
    for token in (inner for outer in markdown.parsed for inner in outer.children or []):
        # An entity such as &#27; becomes a character only in parsing.
        token.content = inert(token.content)
    Console(stderr=True).print(markdown)


class LiveProgress(Progress):
    """Finished paragraphs are printed for good. The one under way is `unfinished`, for a prompt to show."""

    def __init__(self, workspace: Path) -> None:
        super().__init__()
        self.workspace = workspace
        self.unfinished = ""

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.Asked | events.RunEnded):
            self.end_stream()
        super().__call__(event)
        if isinstance(event, events.FilesChanged) and event.changes and event.cause not in ("undo", "job"):
            self._show_changes(event)

    def stream(self, text: str) -> None:
        self.unfinished += text
        done, _, rest = self.unfinished.rpartition("\n\n")
        if done.strip() and done.count("```") % 2 == 0 and rest[:1].strip():
            show_markdown(done)
            say(err=True)
            self.unfinished = rest

    def end_stream(self) -> None:
        if self.unfinished.strip():
            show_markdown(self.unfinished)
        self.unfinished = ""

    def _show_changes(self, event: events.FilesChanged) -> None:
        self.end_stream()
        taken_back = event.cause == "rollback"
        files = to_files(event.changes)
        for file in diffs(objects_of(self.workspace), files[:_MOST_DIFFS]):
            lines = file.diff.splitlines()
            body = lines[next((index for index, line in enumerate(lines) if line.startswith("@@")), 1) :]
            self.line(f"  {file.status} {file.path}{' (taken back)' if taken_back else ''}", bold=True)
            if body and not taken_back:
                show_diff("\n".join(line[:300] for line in body[:_MOST_DIFF_LINES]), err=True)
                if len(body) > _MOST_DIFF_LINES:
                    self.line(f"  … {len(body) - _MOST_DIFF_LINES} more lines; /diff shows all", dim=True)
        if len(files) > _MOST_DIFFS:
            self.line(f"  … and {len(files) - _MOST_DIFFS} more files; /diff shows all", dim=True)
