"""What the real APIs answer 400 to."""

import hashlib
import json
import re


class Rejected(Exception):
    pass


def require(condition, message):
    if not condition:
        raise Rejected(message)


def without_cache_marks(value):
    if isinstance(value, dict):
        return {key: without_cache_marks(item) for key, item in value.items() if key != "cache_control"}
    return [without_cache_marks(item) for item in value] if isinstance(value, list) else value


def bindings(body):
    """For each place in the conversation, the end included, a digest of everything before it."""
    digest = hashlib.sha256()
    for part in ([body["model"], body.get("system"), body.get("tools")], *body["messages"]):
        digest.update(json.dumps(without_cache_marks(part)).encode())
        yield digest.hexdigest()


def sign(binding, thinking):
    return hashlib.sha256((binding + thinking).encode()).hexdigest()


def check_tools(names, schemas):
    require(len(set(names)) == len(names), "tools: names must be unique")
    require(all(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name) for name in names), "tools: invalid name")
    for schema in schemas:
        require(schema.get("type") == "object", "tools: the schema must be an object")
        require(not {"oneOf", "anyOf", "allOf"} & schema.keys(), "tools: no combinators at the top level")


def anthropic(body):
    require(not {"temperature", "top_p", "top_k"} & body.keys(), "sampling parameters are not supported")
    require(body.get("max_tokens"), "max_tokens is required")
    require(json.dumps(body).count('"cache_control"') <= 4, "at most 4 cache breakpoints")
    require(all(block["text"].strip() for block in body.get("system", [])), "system: blank text block")
    require(body["messages"][0]["role"] == "user", "the first message must be the user's")
    tools = body.get("tools", [])
    check_tools([tool["name"] for tool in tools], [tool["input_schema"] for tool in tools])
    open_calls, seen = set(), set()
    for message, binding in zip(body["messages"], bindings(body), strict=False):
        require(message["content"], "a message has no content")
        require(message["role"] == "user" or not open_calls, "tool_use without tool_result")
        for block in message["content"]:
            match block["type"]:
                case "text":
                    require(block["text"].strip(), "blank text block")
                    require(message["role"] == "assistant" or not open_calls, "text before tool_result")
                case "thinking":
                    require(block["signature"] == sign(binding, block["thinking"]), "bound to a different conversation")
                case "redacted_thinking":
                    require(block["data"] == sign(binding, ""), "bound to a different conversation")
                case "tool_use":
                    require(re.fullmatch(r"[A-Za-z0-9_-]+", block["id"]) and block["id"] not in seen, "bad tool_use id")
                    require(isinstance(block["input"], dict) and block["name"], "bad tool_use")
                    open_calls.add(block["id"])
                    seen.add(block["id"])
                case "tool_result":
                    require(block["tool_use_id"] in open_calls, "unexpected tool_use_id")
                    open_calls.remove(block["tool_use_id"])
    require(not open_calls, "tool_use without tool_result")
    last = body["messages"][-1]
    require(last["role"] == "user" or last["content"][-1]["type"] == "server_tool_use", "prefill is not supported")


def is_json_object(text):
    try:
        return isinstance(json.loads(text, parse_constant=int), dict)
    except ValueError:
        return False


def responses(body):
    tools = body.get("tools", [])
    check_tools([tool["name"] for tool in tools], [tool["parameters"] for tool in tools])
    open_calls, seen = set(), set()
    for item, following in zip(body["input"], [*body["input"][1:], {}], strict=True):
        match item.get("type"):
            case "reasoning":
                require(item.get("encrypted_content") == f"whole-{item['id']}", "the reasoning was not stored")
                require(following.get("id", "")[2:] == item["id"][2:], "reasoning without its required following item")
            case "function_call":
                require(0 < len(item["call_id"]) <= 64 and item["call_id"] not in seen, "bad call_id")
                require(is_json_object(item["arguments"]), "arguments are not JSON")
                open_calls.add(item["call_id"])
                seen.add(item["call_id"])
            case "function_call_output":
                require(item["call_id"] in open_calls, "no tool call found for the output")
                open_calls.remove(item["call_id"])
            case _:
                require(item["content"], "a message has no content")
    require(not open_calls, "no tool output found for a call")


def chat(body, native=False):
    tools = [tool["function"] for tool in body.get("tools", [])]
    require(body.get("tools") != [], "tools may not be empty")
    check_tools([tool["name"] for tool in tools], [tool["parameters"] for tool in tools])
    open_calls, seen = set(), set()
    for message in body["messages"]:
        if message["role"] == "tool":
            require(message["tool_call_id"] in open_calls, "a tool message must answer a call")
            open_calls.remove(message["tool_call_id"])
            continue
        require(not open_calls, "each call needs a tool message")
        require(not (native and isinstance(message["content"], list)), "content must be text")
        require(str(message["content"] or "").strip() or message.get("tool_calls"), "a message has no content")
        for call in message.get("tool_calls", []):
            arguments = call["function"]["arguments"]
            require(isinstance(arguments, dict) if native else is_json_object(arguments), "arguments are not JSON")
            require(call["id"] and call["id"] not in seen and (native or len(call["id"]) <= 40), "bad call id")
            open_calls.add(call["id"])
            seen.add(call["id"])
    require(not open_calls, "each call needs a tool message")


def ollama(body):
    require(body.get("truncate") is False and body["options"]["num_ctx"], "the prompt would be truncated silently")
    chat(body, native=True)
