"""Sprag as an agent for Harbor. It installs this checkout in the task's container, and runs the task there."""

import json
import shlex
import shutil
import tempfile
from pathlib import Path

from harbor.agents.capabilities import AgentCapabilities
from harbor.agents.installed.base import BaseInstalledAgent
from harbor.agents.options import InstalledAgentOptions

CHECKOUT = Path(__file__).resolve().parents[2]
HOME = "/installed-agent"
SPRAG = f"{HOME}/venv/bin/sprag"
INSTALL = f"""set -e
export PATH="$PATH:{HOME}/bin" UV_PYTHON_INSTALL_DIR={HOME}/python UV_CACHE_DIR={HOME}/cache
command -v uv || curl -LsSf https://astral.sh/uv/install.sh | UV_UNMANAGED_INSTALL={HOME}/bin sh
cd {HOME}
uv venv --quiet --python '>=3.11' venv
uv pip install --quiet --compile-bytecode --python venv --constraint source/constraints.txt ./source
chmod -R a+rX .
mkdir -m 777 state scratch
"""
# Sprag refuses a workspace that holds the home folder or its own state.
CHOOSE_WORKSPACE = f'case "$HOME/" in "${{PWD%/}}"/*) cd {HOME}/scratch;; esac'
PASSED_ON = ("ANTHROPIC_", "OPENAI_", "OLLAMA_")


class SpragOptions(InstalledAgentOptions):
    max_steps: int = 500
    max_cost: float | None = None


class Sprag(BaseInstalledAgent):
    capabilities = AgentCapabilities(atif=True, reasoning_effort=True)
    options_model = SpragOptions

    @staticmethod
    def name():
        return "sprag"

    def get_version_command(self):
        return f"{SPRAG} --version"

    def parse_version(self, stdout):
        return stdout.split()[-1]

    async def install(self, environment):
        await self.ensure_system_dependencies(environment, ("bash", "curl", "git"))
        with tempfile.TemporaryDirectory() as source:
            shutil.copytree(CHECKOUT / "src", Path(source, "src"), ignore=shutil.ignore_patterns("__pycache__"))
            for name in ("pyproject.toml", "constraints.txt", "README.md", "LICENSE"):
                shutil.copy(CHECKOUT / name, source)
            await environment.upload_dir(source, f"{HOME}/source")
        await self.exec_as_root(environment, INSTALL)

    async def run(self, instruction, environment, context):
        if "/" not in (self.model_name or ""):
            raise ValueError("Name a model as PROTOCOL/NAME, as in --model anthropic/claude-sonnet-5-6.")
        env = {prefix + key: value for prefix in PASSED_ON for key, value in self._get_env_prefixed(prefix).items()}
        env["SPRAG_HOME"] = f"{HOME}/state"
        # The container is the sandbox, and nobody is there to ask.
        words = [SPRAG, "run", "--model", self.model_name.replace("/", ":", 1)]
        words += ["--without", "sandbox", "--without", "approvals", "--without", "ask_user"]
        limits = {"--max-steps": self.options.max_steps, "--max-cost": self.options.max_cost}
        for flag, value in {**limits, "--effort": self.options.reasoning_effort}.items():
            words += [flag, str(value)] if value else []
        task, logs = f"{HOME}/task.txt", self.environment_logs_dir
        await self._upload_config_text(
            environment, content=self.render_instruction(instruction), remote_path=task, filename="task.txt"
        )
        # Status 3 is a limit that was reached. That is a result, and no fault.
        command = f"{shlex.join(words)} - < {task} 2>&1 | tee {logs}/sprag.txt || [ $? = 3 ]"
        try:
            await self.exec_as_agent(environment, f"{CHOOSE_WORKSPACE}; {command}", env=env)
        finally:
            await environment.exec(f"{SPRAG} show last --atif > {logs}/trajectory.json", env=env)

    def populate_context_post_run(self, context):
        path = self.logs_dir / "trajectory.json"
        if path.is_file() and path.stat().st_size:
            totals = json.loads(path.read_text())["final_metrics"]
            context.n_input_tokens = totals["total_prompt_tokens"]
            context.n_output_tokens = totals["total_completion_tokens"]
            context.n_cache_tokens = totals["total_cached_tokens"]
            context.cost_usd = totals["total_cost_usd"]
