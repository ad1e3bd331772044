"""One scripted turn as each protocol's stream of events."""

import json

from support import rules


def halves(text):
    return [text[: len(text) // 2], text[len(text) // 2 :]]


def stop_of(turn, finished, calls, cut_off):
    return turn.stop or (cut_off if turn.cut_off else calls if turn.calls else finished)


def anthropic(turn, body, tokens):
    binding = list(rules.bindings(body))[-1]
    blocks = []
    if turn.thinking is not None:
        deltas = [{"type": "thinking_delta", "thinking": part} for part in halves(turn.thinking)]
        deltas.append({"type": "signature_delta", "signature": rules.sign(binding, turn.thinking)})
        blocks.append(({"type": "thinking", "thinking": "", "signature": ""}, deltas))
        blocks.append(({"type": "redacted_thinking", "data": rules.sign(binding, "")}, []))
    if turn.text:
        blocks.append(
            ({"type": "text", "text": ""}, [{"type": "text_delta", "text": part} for part in halves(turn.text)])
        )
    for id, name, arguments in turn.calls:
        deltas = [{"type": "input_json_delta", "partial_json": part} for part in halves(arguments)]
        blocks.append(({"type": "tool_use", "id": id, "name": name, "input": {}}, deltas))
    if turn.stop == "pause_turn":
        blocks.append(({"type": "server_tool_use", "id": "srv_1", "name": "web_search", "input": {}}, []))

    yield {"type": "message_start", "message": {"usage": {"input_tokens": tokens, "output_tokens": 1}}}
    yield {"type": "a_future_event"}
    for index, (block, deltas) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    stop = stop_of(turn, "end_turn", "tool_use", "max_tokens")
    yield {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"output_tokens": 10}}
    yield {"type": "message_stop"}


def responses(turn, body, tokens):
    number = len(body["input"])
    items = [
        {"type": "function_call", "id": f"fc_{number}", "call_id": id, "name": name, "arguments": arguments}
        for id, name, arguments in turn.calls
    ]
    if turn.text:
        content = [{"type": "output_text", "text": turn.text}]
        items.insert(0, {"type": "message", "id": f"ms_{number}", "role": "assistant", "content": content})
    if turn.thinking is not None:
        items.insert(0, {"type": "reasoning", "id": f"rs_{number}", "encrypted_content": f"whole-rs_{number}"})

    yield {"type": "response.created"}
    yield from ({"type": "response.output_text.delta", "delta": part} for part in halves(turn.text))
    for item in items:
        yield {"type": "response.output_item.added", "item": item | {"encrypted_content": "partial"}}
        yield {"type": "response.output_item.done", "item": item}
    reason = stop_of(turn, None, None, "max_output_tokens")
    status = "incomplete" if reason else "completed"
    usage = {"input_tokens": tokens, "output_tokens": 10}
    yield {
        "type": f"response.{status}",
        "response": {"status": status, "incomplete_details": {"reason": reason}, "usage": usage},
    }


def chat(turn, body, tokens):
    deltas = [{"role": "assistant"}, *({"content": part} for part in halves(turn.text))]
    if turn.thinking is not None:
        deltas[1:1] = [{"reasoning_content": part} for part in halves(turn.thinking)]
    for index, (id, name, arguments) in enumerate(turn.calls):
        first, rest = halves(arguments)
        deltas.append({"tool_calls": [{"index": index, "id": id, "function": {"name": name, "arguments": first}}]})
        deltas.append({"tool_calls": [{"index": index, "function": {"arguments": rest}}]})
    yield from ({"choices": [{"delta": delta}]} for delta in deltas)
    stop = stop_of(turn, "stop", "tool_calls", "length")
    yield {
        "choices": [{"delta": {}, "finish_reason": stop}],
        "usage": {"prompt_tokens": tokens, "completion_tokens": 10},
    }


def ollama(turn, body, tokens):
    yield {"message": {"thinking": turn.thinking or ""}}
    yield from ({"message": {"content": part}} for part in halves(turn.text))
    for id, name, arguments in turn.calls:
        parsed = json.loads(arguments) if rules.is_json_object(arguments) else arguments
        yield {"message": {"tool_calls": [{"id": id, "function": {"name": name, "arguments": parsed}}]}}
    yield {
        "done": True,
        "done_reason": stop_of(turn, "stop", "stop", "length"),
        "prompt_eval_count": tokens,
        "eval_count": 10,
    }


def framed(event, path):
    data = json.dumps(event)
    if path == "chat":
        return f"{data}\n".encode()
    return (f"event: {event['type']}\n" if "type" in event else "").encode() + f"data: {data}\n\n".encode()
