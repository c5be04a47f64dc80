"""A stand-in for an ACP agent. It says its first argument and its folder.

Each further argument is a JSON object of fields to add to its answer to one prompt, in order.
"""

import json
import sys
from pathlib import Path


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


if __name__ == "__main__":
    additions = map(json.loads, sys.argv[2:])
    for request in map(json.loads, sys.stdin):
        result = {"protocolVersion": 1, "sessionId": "s", "stopReason": "end_turn"}
        if request["method"] == "session/prompt":
            text = f"{sys.argv[1]} in {Path.cwd().name}"
            update = {
                "sessionUpdate": "agent_message_chunk",
                "content": {"type": "text", "text": text},
            }
            send(method="session/update", params={"sessionId": "s", "update": update})
            result |= next(additions, {})
        if "id" in request:
            send(id=request["id"], result=result)
