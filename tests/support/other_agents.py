"""Transcripts as Claude Code, Codex and Gemini CLI write them. A step is a user's message, or a tuple for a call."""

import json
import re
from itertools import count

LATER = "2099-01-01T10:00:00Z"


def _save(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def claude_rows(folder, *steps, session="s", time=LATER):
    """A call is ("edit", path, new), ("run", command, status), ("refuse", command, words) or ("answer",).

    ("blocked", call, words) is a call that a hook blocked. ("told", words) is a hook's answer to the call before it,
    and ("sent back", words) to a stop.
    """
    ids, rows = count(), []

    def add(kind, content, **more):
        common = {"uuid": f"{session}-{next(ids)}", "sessionId": session, "cwd": str(folder), "timestamp": time}
        rows.append({"type": kind, "message": {"content": content}, **common, **more})

    for step in steps:
        if isinstance(step, dict):
            rows.append(step)
        elif isinstance(step, str):
            add("user", step)
        elif step[0] == "answer":
            add("assistant", [{"type": "text", "text": "Done."}])
        elif step[0] == "sent back":
            add("user", f"Stop hook feedback:\n[sprag hook]: {step[1]}", isMeta=True)
        elif step[0] == "told":
            said = {"blockingError": f"[sprag hook]: {step[1]}", "command": "sprag hook"}
            call = rows[-1]["message"]["content"][0]["tool_use_id"]
            attachment = {"type": "hook_blocking_error", "toolUseID": call, "blockingError": said}
            rows.append({"type": "attachment", "attachment": attachment, "timestamp": time})
        elif step[0] == "blocked":
            rows += claude_rows(folder, step[1], session=f"{session}-{next(ids)}", time=time)
            rows[-1]["message"]["content"][0] |= {"content": f"PreToolUse hook error: {step[2]}", "is_error": True}
        else:
            verb, first, second = step
            edit = {"file_path": f"{folder}/{first}", "old_string": "old", "new_string": second}
            name, input = ("Edit", edit) if verb == "edit" else ("Bash", {"command": first})
            refusal = f"The user doesn't want to proceed with this tool use. To tell you how, the user said:\n{second}"
            text = {"edit": "Edited.", "refuse": refusal}.get(verb, f"Exit code {second}\nfatal: no such remote")
            id, is_error = f"{session}-t{next(ids)}", verb == "refuse" or (verb == "run" and second != 0)
            add("assistant", [{"type": "tool_use", "id": id, "name": name, "input": input}])
            add("user", [{"type": "tool_result", "tool_use_id": id, "content": text, "is_error": is_error}])
    return rows


def claude(home, folder, *steps, session="s", **more):
    path = home / ".claude/projects" / re.sub(r"[^A-Za-z0-9]", "-", str(folder)) / f"{session}.jsonl"
    return _save(path, claude_rows(folder, *steps, session=session, **more))


def codex(home, folder, *steps, session="s"):
    def item(step):
        if isinstance(step, str):
            return {"type": "UserMessage", "content": [{"type": "text", "text": step}]}
        if step[0] == "answer":
            return {"type": "AgentMessage", "content": [{"type": "Text", "text": "Done."}]}
        if step[0] == "sent back":
            return {"type": "HookPrompt", "fragments": [{"text": step[1]}]}
        if step[0] == "edit":
            change = {"type": "update", "unified_diff": f"@@ -1 +1 @@\n-old\n+{step[2]}\n"}
            return {"type": "FileChange", "changes": {f"{folder}/{step[1]}": change}, "status": "completed"}
        command = {"command": ["/bin/bash", "-lc", step[1]], "cwd": folder.as_uri(), "exit_code": step[2]}
        return {"type": "CommandExecution", "aggregated_output": "fatal: no such remote", **command}

    def row(step):
        if step[0] in ("blocked", "told"):
            words = f"Command blocked by PreToolUse hook: {step[2]}" if step[0] == "blocked" else step[1]
            output = [{"text": f"Script failed\nOutput:\n\nScript error:\n{words}"}]
            return {"type": "response_item", "payload": {"type": "custom_tool_call_output", "output": output}}
        return {"type": "event_msg", "payload": {"type": "item_completed", "item": item(step)}}

    rows = [row(step) | {"timestamp": LATER} for step in steps]
    opening = {"type": "session_meta", "payload": {"id": session, "cwd": str(folder)}}
    return _save(home / f".codex/sessions/2099/01/01/rollout-{session}.jsonl", [opening, *rows])


def gemini(home, folder, *steps, session="s"):
    rows = [{"sessionId": session, "projectHash": "0"}]
    for id, step in enumerate(steps):
        message = {"id": str(id), "timestamp": LATER, "type": "gemini", "content": ""}
        if isinstance(step, str):
            rows.append(message | {"type": "user", "content": [{"text": step}]})
        elif step[0] == "answer":
            rows.append(message | {"content": "Done."})
        else:
            edit = {"name": "replace", "args": {"file_path": step[1], "old_string": "old", "new_string": step[2]}}
            call = {"id": f"c{id}"} | (
                edit if step[0] == "edit" else {"name": "run_shell_command", "args": {"command": step[1]}}
            )
            output = (
                f"Output: fatal: no such remote\nExit Code: {step[2]}" if step[0] == "run" and step[2] else "Output: ok"
            )
            done = call | {"status": "success", "result": [{"functionResponse": {"response": {"output": output}}}]}
            rows += [message | {"toolCalls": [it]} for it in (call | {"status": "scheduled"}, done, done)]
    path = _save(home / f".gemini/tmp/{folder.name}/chats/session-{session}.jsonl", rows)
    (path.parent.parent / ".project_root").write_text(str(folder))
    return path


def add_rule(root, guard, id="r"):
    (root / ".sprag/rules").mkdir(parents=True, exist_ok=True)
    (root / f".sprag/rules/{id}.toml").write_text(f"[guard]\nmessage = 'Mind the rule.'\n{guard}\n")
