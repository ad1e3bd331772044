"""What each harness does, streaming and otherwise with its defaults, when a scripted model or its server misbehaves."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import count

from contest import ours, peer, scripted
from support.server import Raw, Turn, use

PATIENCE, MOST_STEPS = 20, 150


def calling(arguments, name="look_up", **fields):
    return Turn(calls=[("call_1", name, arguments)], **fields)


def error(status, kind, message, **headers):
    body = {"type": "error", "error": {"type": kind, "code": kind, "message": message}}
    return Raw(status, body, headers={name.replace("_", "-"): value for name, value in headers.items()})


def no_credit(body):
    if "input" in body:
        return error(429, "insufficient_quota", "You exceeded your current quota.")
    return error(400, "invalid_request_error", "Your credit balance is too low.")


# Each fault: the first reply, and the calls that may rightly run. The next reply is "Done."
# A function gives every reply.
FAULTS = {
    "None": (calling('{"text": "a"}'), ["a"]),
    "The tool raises": (calling('{"text": "boom"}'), ["boom"]),
    "An unknown tool": (calling("{}", "look"), []),
    "Malformed JSON": (calling('{"text": "a'), []),
    "Arguments that fail the schema": (calling('{"text": {"a": 1}}'), []),
    "The output limit cuts a call": (calling('{"text": "hal', cut_off=True), []),
    "An empty reply": (Turn(), []),
    "A reply of whitespace": (Turn(" \n"), []),
    "A call written as text": (Turn('<tool_call>{"name": "look_up", "arguments": {}}</tool_call>'), []),
    "The connection drops mid-stream": (Turn("The answer i", fault="drop"), []),
    "The stream ends with no final event": (Turn("The answer i", fault="end"), []),
    "An error event after 200": (Turn("The answer i", fault="error"), []),
    "429": (error(429, "rate_limit_error", "Slow down."), []),
    "529": (error(529, "overloaded_error", "Overloaded."), []),
    "A `retry-after` of two days": (error(429, "rate_limit_error", "Slow down.", retry_after=172_800), []),
    "A spent quota": (no_credit, []),
    "A refusal": (Turn("I was about t", stop="refusal"), []),
    "An unknown stop reason": (Turn("I was about t", stop="a_new_reason"), []),
    "A repeated id": (Turn(calls=[("call_1", "look_up", f'{{"text": "{text}"}}') for text in "ab"]), ["a", "b"]),
    "Empty arguments": (calling(""), ["nothing"]),
    "A lone surrogate in a result": (calling('{"text": "surrogate"}'), ["surrogate"]),
    "A NUL in a result": (calling('{"text": "nul"}'), ["nul"]),
    "The same call for ever": (lambda body: Turn(calls=[use("look_up", text="a")]), ["a"]),
    "The same failure for ever": (lambda body: Turn(calls=[use("look_up", text="boom")]), ["boom"]),
}


def outcome(command, first, rightly):
    requests = count()

    def answer(body, size):
        number = next(requests)
        if callable(first) and number < MOST_STEPS:
            return first(body)
        if number == 0 and "input" in body and getattr(first, "stop", None) == "refusal":
            return Turn(first.text, stop="content_filter")
        return first if number == 0 else Turn("Done.")

    with scripted(answer, STREAM="1") as (folder, environment):
        try:
            done = subprocess.run(
                command, cwd=folder, env=environment, capture_output=True, text=True, timeout=PATIENCE
            )
        except subprocess.TimeoutExpired:
            return f"still going at {PATIENCE} s"
    calls = {line.removeprefix("looked up: ") for line in done.stderr.splitlines() if line.startswith("looked up: ")}
    if next(requests) > MOST_STEPS:
        return f"still going at {MOST_STEPS} steps"
    if calls - set(rightly):
        return "**ran the call**"
    if done.returncode:
        return "failed clearly"
    if done.stdout.strip() != "Done.":
        return "**false answer**"
    return "survived" if calls == set(rightly) else "**lost a call**"


def main():
    commands = {
        "Sprag, anthropic": ours("with_sprag", "anthropic"),
        "LangChain": peer("langchain"),
        "Pydantic AI": peer("pydantic_ai"),
        "Sprag, openai": ours("with_sprag", "openai"),
        "OpenAI Agents SDK": peer("openai_agents"),
    }
    print("| Fault |", *(f"{name} |" for name in commands), f"\n|{'---|' * (len(commands) + 1)}")
    with ThreadPoolExecutor(2) as pool:
        rows = {name: [pool.submit(outcome, c, *fault) for c in commands.values()] for name, fault in FAULTS.items()}
        for name, row in rows.items():
            print(f"| {name} |", *(f"{cell.result()} |" for cell in row), flush=True)


if __name__ == "__main__":
    main()
