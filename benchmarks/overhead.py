"""CPU and memory that each harness spends on a run, against an instant scripted model. Linux only."""

import statistics
import subprocess
from pathlib import Path
from typing import NamedTuple

from contest import ours, peer, scripted
from gauges import cpu_seconds, peak_megabytes
from support.server import Turn, use

STEPS, ROUNDS = 200, 5


class Cost(NamedTuple):
    first: float
    step: float
    megabytes: float
    journal: float


def measure(command, steps):
    """The gauges are read as each request arrives."""
    cpu, peak = [], []

    def answer(body, size):
        if not body.get("tools"):
            return Turn("A summary of what was looked up.")
        cpu.append(cpu_seconds(process.pid) * 1000)
        if len(cpu) <= steps:
            return Turn(calls=[use("look_up", text=f"item {len(cpu)}")])
        peak.append(peak_megabytes(process.pid))
        return Turn("Done.")

    with scripted(answer, STEPS=str(2 * steps)) as (folder, environment):
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=-1, stderr=-1, text=True)
        output, errors = process.communicate()
        assert output.strip() == "Done." and errors.count("looked up:") == steps, errors[-2000:]
        journal = sum(path.stat().st_size for path in Path(environment["SPRAG_HOME"]).glob("journal.db*"))
    return Cost(cpu[0], (cpu[-1] - cpu[0]) / steps, peak[0], journal / 1e6)


def main():
    commands = {
        ("anthropic", "Bare loop"): ours("bare_anthropic"),
        ("anthropic", "Sprag"): ours("with_sprag", "anthropic"),
        ("anthropic", "LangChain"): peer("langchain"),
        ("anthropic", "Pydantic AI"): peer("pydantic_ai"),
        ("openai", "Bare loop"): ours("bare_openai"),
        ("openai", "Sprag"): ours("with_sprag", "openai"),
        ("openai", "OpenAI Agents SDK"): peer("openai_agents"),
    }
    rounds = [{key: measure(command, STEPS) for key, command in commands.items()} for _ in range(ROUNDS)]
    costs = {key: [statistics.median(row) for row in zip(*(r[key] for r in rounds), strict=True)] for key in commands}
    print("| SDK | Harness | CPU to the first request | CPU a step | Peak memory |\n|---|---|---|---|---|")
    for (sdk, name), cost in costs.items():
        cells = zip(("{:,.0f} ms", "{:.1f} ms", "{:.0f} MiB"), cost, costs[sdk, "Bare loop"], strict=False)
        print(f"| {sdk} | {name} |", *(f"{form.format(own)} ({own / bare:.2f}) |" for form, own, bare in cells))


if __name__ == "__main__":
    main()
