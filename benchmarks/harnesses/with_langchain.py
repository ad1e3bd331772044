from langchain.agents import create_agent
from langchain.chat_models import init_chat_model
from task import CLAUDE, INSTRUCTIONS, STEPS, STREAM, TASK, look_up

agent = create_agent(init_chat_model(f"anthropic:{CLAUDE}", streaming=STREAM), [look_up], system_prompt=INSTRUCTIONS)
state = agent.invoke({"messages": [{"role": "user", "content": TASK}]}, {"recursion_limit": 3 * STEPS} if STEPS else {})
print(state["messages"][-1].text)
