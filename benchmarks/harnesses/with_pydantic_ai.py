from pydantic_ai import Agent, UsageLimits
from task import CLAUDE, INSTRUCTIONS, STEPS, STREAM, TASK, look_up


async def watch(context, events):
    async for _ in events:
        pass


agent = Agent(f"anthropic:{CLAUDE}", instructions=INSTRUCTIONS, tools=[look_up])
limits = UsageLimits(request_limit=STEPS) if STEPS else None
print(agent.run_sync(TASK, usage_limits=limits, event_stream_handler=watch if STREAM else None).output)
