"""A bare stdio MCP server that lists whatever tools its argument holds, as JSON."""

import json
import sys

print("A banner that is not JSON", flush=True)
for request in map(json.loads, sys.stdin):
    answers = {
        "initialize": {
            "protocolVersion": "2025-06-18",
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "odd", "version": "1"},
        },
        "tools/list": {"tools": json.loads(sys.argv[1])},
        "tools/call": {"content": [{"type": "text", "text": f"called {request.get('params', {}).get('name')}"}]},
    }
    if "id" in request:
        known = request["method"] in answers
        body = {"result": answers[request["method"]]} if known else {"error": {"code": -32601, "message": "Unknown"}}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **body}), flush=True)
