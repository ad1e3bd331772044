from anthropic import Anthropic
from task import CLAUDE, INSTRUCTIONS, TASK, look_up

client, messages = Anthropic(), [{"role": "user", "content": TASK}]
schema = {"type": "object", "properties": {"text": {"type": "string"}}}
tools = [{"name": "look_up", "description": look_up.__doc__, "input_schema": schema}]
while True:
    reply = client.messages.create(model=CLAUDE, max_tokens=4096, system=INSTRUCTIONS, tools=tools, messages=messages)
    if not (calls := [block for block in reply.content if block.type == "tool_use"]):
        break
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": look_up(**call.input)} for call in calls]
    messages.append({"role": "assistant", "content": [block.to_dict() for block in reply.content]})
    messages.append({"role": "user", "content": results})
print(reply.content[0].text)
