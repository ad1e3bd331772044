import asyncio

from agents import Agent, Runner, function_tool
from task import GPT, INSTRUCTIONS, STEPS, STREAM, TASK, look_up


async def main():
    agent = Agent("Looker", instructions=INSTRUCTIONS, model=GPT, tools=[function_tool(look_up)])
    limits = {"max_turns": STEPS} if STEPS else {}
    if not STREAM:
        return await Runner.run(agent, TASK, **limits)
    result = Runner.run_streamed(agent, TASK, **limits)
    async for _ in result.stream_events():
        pass
    return result


print(asyncio.run(main()).final_output)
