"""The story that the ratchet's tests share: a deprecated library, and models that use it."""

import json
import random

from sprag.core.messages import Note
from sprag.testing import ScriptedModel, call
from support.server import use

LINE = "Use routes_v2, never legacy_route_math."
RULE = ["--id", "no-legacy", "--rule", LINE, "--adds", r"\blegacy_route_math\b", "--files", "*.py"]
BAD, GOOD = "import legacy_route_math\n", "import routes_v2\n"


def writer(content):
    """For the server: it writes the file, then answers."""
    return lambda body: (
        "Done."
        if "Created opt.py" in json.dumps(body["input"][-1])
        else use("write_file", path="opt.py", content=content(body))
    )


def erring(name, rate_without, rate_with, seed=0):
    """A scripted model that makes the mistake at known rates."""
    rng = random.Random(seed)

    def step(request):
        if not isinstance(request.messages[-1], Note) and request.messages[-1].answers[0][1].text.startswith("Created"):
            return "Done."
        rate = rate_with if LINE in request.system else rate_without
        return call("write_file", path="opt.py", content=BAD if rng.random() < rate else GOOD)

    return ScriptedModel(*[step] * 1000, name=name)
