"""The loop of a tutorial, to measure Sprag against: two tools, AGENTS.md, the sandbox and a step cap.

It is the fixed point of the comparison, so it must not change. It imports no text from the product: its descriptions
are copies of Sprag's first ones, and its errors are the shell's. It records its steps, for `sprag show`.
"""

from sprag import Agent, Layer, ToolResult
from sprag.core.events import CallFinished, Replied
from sprag.core.messages import Request, ToolSpec
from sprag.core.steps import call_model, stack
from sprag.layers.budget import Budget


def _spec(name, description, *parameters):
    properties = {parameter: {"type": "string"} for parameter in parameters}
    return ToolSpec(name, description, {"type": "object", "properties": properties, "required": list(parameters)})


TOOLS = (
    _spec(
        "run_bash",
        "Run a bash command in the workspace and get its output and exit code. Use it to list, search, move and run "
        "files.\nEach call is a new shell with no input, and background processes end with it.",
        "command",
    ),
    _spec(
        "write_file",
        "Create a file with this content, or replace all of one. Missing folders are created.",
        "path",
        "content",
    ),
)
_WRITE = 'mkdir -p -- "$(dirname -- "$1")" && cat > "$1" && echo "Wrote $1"'


async def _use(workspace, call):
    try:
        if call.name == "run_bash":
            output = await workspace.run(call.input["command"], timeout=120)
        elif call.name == "write_file":
            output = await workspace.run(_WRITE, timeout=120, args=[call.input["path"]], stdin=call.input["content"])
        else:
            return f"Unknown tool: {call.name}"
    except Exception as error:
        return f"Error: {error!r}"
    return f"{output.text[:10_000]}\n[exit code {output.exit_code}]".strip()


class MinimalLoop(Layer):
    """It takes the place of Sprag's loop."""

    async def wrap_run(self, run, setup, next):
        system = (run.files.root / "AGENTS.md").read_text()
        ask = stack([layer.wrap_model for layer in setup.layers], call_model)
        while True:
            reply = await ask(run, Request(setup.model, system, TOOLS, run.history.messages))
            run.record(Replied(reply=reply))
            if not reply.calls:
                return reply.text
            for call in reply.calls:
                result = ToolResult(await _use(run.files, call))
                run.record(CallFinished(call_id=call.id, name=call.name, result=result))


def minimal_agent(stage, model, journal, referee, *, steps):
    layers = [MinimalLoop(), Budget(max_steps=steps), referee]
    return Agent(model, workspace=stage.workspace, layers=layers, sandbox=stage.sandbox, journal=journal)
