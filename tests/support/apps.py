"""Agents for `--agent`. Their effects are lines in the file that EFFECTS names."""

import asyncio
import os
from pathlib import Path

from sprag import Agent, Flow, Run, workflow


async def effect(run: Run, name: str, hold: bool = False) -> str:
    """Have an effect. With `hold`, go on only once the gate is open."""
    log = Path(os.environ["EFFECTS"])
    with log.open("a") as file:
        file.write(f"{run.id} {name} {os.getpid()}\n")
    while hold and not log.with_suffix(".open").exists():
        await asyncio.sleep(0.05)
    return f"Did {name}."


plain = Agent("openai:gpt-6.2-sol", tools=[effect])
with_files = Agent("openai:gpt-6.2-sol", tools=[effect], workspace=".")


@workflow
async def team(flow: Flow, task: str) -> str:
    first = await flow.run("first", plain, "first")
    both = await asyncio.gather(flow.run("left", plain, "left"), flow.run("right", plain, "right hold"))
    return await flow.step("join", " ".join, [first, *both])
