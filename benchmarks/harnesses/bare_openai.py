import json

from openai import OpenAI
from task import GPT, INSTRUCTIONS, TASK, look_up

client, items = OpenAI(), [{"role": "user", "content": TASK}]
schema = {"type": "object", "properties": {"text": {"type": "string"}}}
tools = [{"type": "function", "name": "look_up", "description": look_up.__doc__, "parameters": schema}]
while True:
    reply = client.responses.create(model=GPT, instructions=INSTRUCTIONS, tools=tools, input=items)
    if not (calls := [item for item in reply.output if item.type == "function_call"]):
        break
    items += [item.to_dict() for item in reply.output]
    for call in calls:
        output = look_up(**json.loads(call.arguments))
        items.append({"type": "function_call_output", "call_id": call.call_id, "output": output})
print(reply.output_text)
