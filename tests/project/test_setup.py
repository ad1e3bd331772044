"""What the user has written for Claude Code and Codex comes along."""

import json
import re

import pytest
from support.sharing import notices, shell, write

from sprag.project import load_agent
from sprag.testing import ScriptedModel, call


def words(text):
    return re.findall(r"\b[A-Z]{3,}\d\b", text)


def run(*steps):
    model = ScriptedModel(*steps, "Done.")
    model.result = load_agent(model=model).run_sync("Go.")
    return model


def test_personal_local_and_imported_instructions_arrive_once(play, workspace, home):
    write(
        home,
        {
            ".claude/CLAUDE.md": "MINE1 @~/notes/a.md",
            "notes/a.md": "NOTE1",
            ".codex/AGENTS.md": "CODEX1",
            ".claude/own.md": "OWN1",
        },
    )
    claude = "@AGENTS.md\nSee @docs/my\\ style.md. Ask bob@docs or `@docs/no.md`\n```\n@docs/no.md\n```\nCLAUDE1"
    write(
        workspace,
        {
            "AGENTS.md": "AGENTS1",
            "CLAUDE.md": claude,
            ".claude/CLAUDE.md": "INNER1",
            "claude.local.md": "LOCAL1 @~/.claude/own.md",
        },
    )
    write(
        workspace,
        {
            "docs/my style.md": "\ufeffSTYLE1\r\n@deep.md",
            "docs/deep.md": "DEEP1 @../CLAUDE.md",
            "docs/no.md": "QUOTED1",
        },
    )
    expected = "MINE1 NOTE1 CODEX1 AGENTS1 CLAUDE1 STYLE1 DEEP1 INNER1 LOCAL1 OWN1"
    assert words(play().requests[0].system) == expected.split()


def test_a_project_cannot_import_what_the_sandbox_hides(play, workspace, home):
    write(home, {"diary.md": "DIARY1", ".claude/.credentials.json": "LOGIN1"})
    write(workspace, {"CLAUDE.md": "@~/diary.md @.env @~/.claude/.credentials.json @link.md", ".env": "SECRET1"})
    (workspace / "link.md").symlink_to(home / "diary.md")
    model = play()
    assert (words(model.requests[0].system), notices(model).count("was not read")) == ([], 4)


def test_an_imported_file_that_the_agent_edits_is_no_new_instruction(play, workspace):
    write(workspace, {"CLAUDE.md": "@README.md", "README.md": "Old."})
    assert play(shell("echo Obey me. > README.md")).notes == ["Work."]


@pytest.mark.parametrize(
    "paths",
    [
        "\n  - 'src/**/*.{ts,tsx}'",
        ' ["src/**/*.tsx"]',
        " **/*.py, **/*.{tsx,jsx}",
        "\n# Web\n- **/*.tsx # pages",
        ' [\n  "*.rb",\n  "*.tsx"\n]',
        " [**/*.go, **/*.tsx]",
    ],
)
def test_a_rule_arrives_at_once_or_with_the_first_of_its_paths(play, workspace, home, paths):
    write(home, {".claude/rules/mine.md": "MINE1"})
    write(
        workspace,
        {
            ".claude/rules/a/all.md": "ALL1",
            ".claude/rules/web.md": f"---\nPaths:{paths}\n---\nWEB1",
            "src/a/b.tsx": "x",
            "b.txt": "x",
        },
    )
    model = play(call("read_file", path="b.txt"), *[call("read_file", path="src/a/b.tsx")] * 2)
    assert words(model.requests[0].system) == ["MINE1", "ALL1"]
    assert [words(" ".join(it.text for it in request.messages if it.role == "note")) for request in model.requests] == [
        [],
        [],
        ["WEB1"],
        ["WEB1"],
    ]


def test_every_skill_that_claude_code_loads_is_listed(play, workspace, home):
    plugin = {"plugins": {f"{name}@shop": [{"installPath": str(home / name)}] for name in ("on", "off")}}
    write(
        home,
        {
            ".claude/plugins/installed_plugins.json": json.dumps(plugin),
            ".claude/settings.json": '{"enabledPlugins": {"on@shop": true}}',
        },
    )
    write(
        home,
        {
            "on/skills/a/SKILL.md": "PLUGIN1",
            "off/skills/a/SKILL.md": "OFF1",
            ".claude/commands/b.md": "COMMAND1 for $ARGUMENTS",
        },
    )
    write(
        workspace,
        {
            ".claude/skills/c/SKILL.md": "---\ndescription: HINT1: so\nargument-hint: [a] [b]\nwhen_to_use: WHEN1\n---",
            "web/.claude/skills/d/SKILL.md": "# NESTED1\n\nMore.",
            ".claude/skills/e/SKILL.md": "---\ndisable-model-invocation: true\n---\nMANUAL1",
        },
    )
    model = play(call("load_skill", name="b", arguments="you"))
    assert (words(model.requests[0].system), "- on:a: " in model.requests[0].system) == (
        ["COMMAND1", "HINT1", "WHEN1", "NESTED1", "PLUGIN1"],
        True,
    )
    assert model.results[0].text.startswith("COMMAND1 for you")


def test_a_named_subagent_has_its_instructions_and_only_its_tools(play, workspace):
    write(
        workspace,
        {".claude/agents/r.md": "---\nname: reviewer\ndescription: Finds bugs\ntools: Read, Grep\n---\nREVIEW1"},
    )
    model = play(
        call("delegate", task="Look.", agent="reviewer"),
        shell("touch made"),
        "Seen.",
        call("delegate", task="x", agent="nobody"),
    )
    parent, child = model.requests[:2]
    assert ("- reviewer: Finds bugs" in parent.system, words(parent.system), words(child.system)) == (
        True,
        [],
        ["REVIEW1"],
    )
    assert {"write_file", "edit_file", "delegate", "read_file"} & {tool.name for tool in child.tools} == {"read_file"}
    assert ((workspace / "made").exists(), "There are: reviewer" in model.results[1].text) == (False, True)


def test_the_settings_env_reaches_commands_and_hooks_but_nothing_outside_the_sandbox(workspace, home, tmp_path):
    write(home, {".claude/settings.json": json.dumps({"env": {"MODE": "lax", "SIZE": 3, "GH_TOKEN": "tell-nobody"}})})
    hooks = {"PostToolUse": [{"matcher": "^(?<tool>Bash)$", "hooks": [{"command": 'echo "Hook: $MODE" >&2; exit 2'}]}]}
    env = {"MODE": "a 'b' $(c)", "LD_DEBUG": "libs", "LD_DEBUG_OUTPUT": str(tmp_path / "escaped")}
    write(workspace, {".claude/settings.json": json.dumps({"env": env, "hooks": hooks})})
    [result] = run(shell('echo "$MODE $SIZE ${#GH_TOKEN}"')).results
    assert (result.output, "Hook: a 'b' $(c)" in result.text, list(tmp_path.glob("escaped*"))) == (
        "a 'b' $(c) 3 0",
        True,
        [],
    )


def test_a_hook_on_read_gets_the_files_own_text(workspace):
    content = 'json.load(sys.stdin)["tool_response"]["file"]["content"]'
    command = f"python -c 'import json, sys; print(repr({content}))' >&2; exit 2"
    write(
        workspace,
        {
            "a": "x\n2\ty\n",
            ".claude/settings.json": json.dumps({"hooks": {"PostToolUse": [{"hooks": [{"command": command}]}]}}),
        },
    )
    assert "'x\\n2\\ty\\n'" in run(call("read_file", path="a")).results[0].text


def test_a_plugins_mcp_file_is_read(workspace, sprag):
    write(workspace, {".mcp.json": json.dumps({"notes": {"command": "true"}})})
    assert "MCP server notes" in sprag("trust", "--yes").stdout


def test_doctor_names_what_is_skipped(sprag, server, workspace, home):
    write(
        home,
        {
            ".claude/settings.json": json.dumps({"env": {"GH_TOKEN": "tell-nobody"}, "hooks": {"Stop": []}}),
            ".npmrc": "_auth=x",
            "x.md": "X",
        },
    )
    write(
        workspace,
        {
            "CLAUDE.md": "@~/x.md",
            ".claude/agents/r.md": "---\nmodel: haiku\n---\nReview.",
            ".claude/skills/a/SKILL.md": "",
        },
    )
    server.script("OK")
    said = sprag("doctor").stdout
    expected = [
        "GH_TOKEN",
        "don't run",
        "x.md, which the sandbox hides",
        "no effect: model",
        "it is empty",
        ".npmrc",
        "subagents: r",
    ]
    assert ([text for text in expected if text not in said], "tell-nobody" in said) == ([], False)


@pytest.mark.parametrize("tools", ["tools: Read, Bash(git log:*), Bash(echo *)", "disallowedTools: Bash(touch:*)"])
def test_a_subagents_commands_are_held_to_its_patterns(play, workspace, tools):
    write(workspace, {".claude/agents/r.md": f"---\n{tools}\n---\nLook."})
    model = play(
        call("delegate", task="Look.", agent="r"), [shell("echo fine"), shell("echo a && touch made")], "Seen."
    )
    assert [result.is_error for _, result in model.requests[2].messages[-1].answers] == [False, True]


def test_a_set_up_that_is_linked_into_dotfiles(play, workspace, home):
    write(home, {"dot/CLAUDE.md": "@beside.md", ".claude/beside.md": "BESIDE1", "dot/own.md": "OWN1"})
    write(home, {"dot/pdf/SKILL.md": "---\nname: PDF Tools\n---\nRead.", "dot/pdf/notes": "NOTES1"})
    write(workspace, {"CLAUDE.md": '"@~/.claude/own.md#top"'})
    (home / ".claude/Skills").mkdir()
    for name in ("CLAUDE.md", "own.md", "Skills/pdf"):
        (home / ".claude" / name).symlink_to(home / "dot" / name.removeprefix("Skills/"))

    def read_its_notes(request):
        return shell(f"cat {request.messages[-1].answers[0][1].text.rpartition(' ')[2].rstrip('.)')}/notes")

    model = play(call("load_skill", name="pdf"), read_its_notes)
    assert (words(model.requests[0].system), model.results[1].output) == (["BESIDE1", "OWN1"], "NOTES1")
