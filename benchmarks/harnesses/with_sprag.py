import sys

from task import CLAUDE, GPT, INSTRUCTIONS, STEPS, TASK, look_up

from sprag import Agent

model = {"anthropic": f"anthropic:{CLAUDE}", "openai": f"openai:{GPT}"}[sys.argv[1]]
limits = {"max_steps": STEPS, "max_cost": 1e6} if STEPS else {}
print(Agent(model, instructions=INSTRUCTIONS, tools=[look_up], **limits).run_sync(TASK).output)
