"""What every harness is given. `STEPS` lifts its limit on steps, and `STREAM` makes it stream."""

import os
import sys

CLAUDE, GPT = "claude-sonnet-5-6", "gpt-6.2-sol"
INSTRUCTIONS, TASK = "You look things up.", "Look it up."
STEPS, STREAM = int(os.environ.get("STEPS", 0)), "STREAM" in os.environ


def look_up(text: str = "nothing") -> str:
    """Look some text up."""
    print(f"looked up: {text}", file=sys.stderr)
    if text == "boom":
        raise OSError("the disk is full")
    return {"surrogate": "\ud83d", "nul": "a\0b"}.get(text, f"{text} is in the index. ".ljust(2000, "x"))
