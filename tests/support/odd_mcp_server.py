"""A bare stdio MCP server that lists whatever tools its argument holds, as JSON."""

import json
import sys

print("A banner that is not JSON", flush=True)
for request in map(json.loads, sys.stdin):
    params = request.get("params", {})
    given = f" with {json.dumps(params['arguments'])}" if params.get("arguments") else ""
    answers = {
        "initialize": {
            "protocolVersion": "2025-06-18",
            "capabilities": {"tools": {}},
            "instructions": "Ask before you look.",
            "serverInfo": {"name": "odd", "version": "1"},
        },
        "tools/list": {"tools": json.loads(sys.argv[1])},
        "tools/call": {"content": [{"type": "text", "text": f"called {params.get('name')}{given}"}]},
    }
    if "id" in request:
        known = request["method"] in answers
        body = {"result": answers[request["method"]]} if known else {"error": {"code": -32601, "message": "Unknown"}}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **body}), flush=True)
