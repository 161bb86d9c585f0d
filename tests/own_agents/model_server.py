"""A scripted server of OpenAI's chat and Responses APIs, for the frameworks' real clients.

The user's message is the script: JSON with one reply for each model call of the turn. A reply is
text, or a list of tool calls. Like the real API, it refuses a history in which a tool call has no
result, or a result no call. It also notes what the tests' tools do, and can hold any request.
"""

import json
import threading
import uuid
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKENS_IN, TOKENS_OUT = 100, 10
THOUGHT = "Let me see."


def script(name, *replies):
    """`{results}` in a text stands for the turn's tool results, and `{users}` for a count."""
    return json.dumps({"name": name, "replies": replies})


def use(tool, **arguments):
    return [{"name": tool, "arguments": arguments}]


class ModelServer(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.reset()

    def reset(self):
        self.seen = Counter()  # such as "name model 1", or what a tool has noted
        self.requests = []
        self.held = {}
        self.failing = Counter()
        self.gives_usage = True

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.release_all()
        self.shutdown()
        self.server_close()

    def hold(self, *points):
        """The first request at each point waits until it is released."""
        self.held |= {point: threading.Event() for point in points}

    def release_all(self):
        for gate in self.held.values():
            gate.set()

    def reach(self, point):
        self.seen[point] += 1
        if self.seen[point] == 1 and point in self.held:
            self.held[point].wait()

    def handle_error(self, *_):
        """A client that was killed or cancelled has gone."""


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path.endswith("/note"):
            self.server.reach(body)
            return self._send(200, {})
        if is_responses := self.path.endswith("/responses"):
            body["messages"] = _as_messages(body["input"])
        self.server.requests.append(body)
        if problem := _problem_in(body["messages"]):
            return self._send(400, {"error": {"message": problem}})
        point, message = _reply_to(body)
        self.server.reach(point)
        if self.server.failing[point] > 0:
            self.server.failing[point] -= 1
            return self._send(500, {"error": {"message": "the model broke"}})
        if is_responses:
            return self._respond(body, message)
        return (self._stream if body.get("stream") else self._answer)(body, message)

    def _answer(self, body, message):
        choice = {"index": 0, "message": message, "finish_reason": _finish(message)}
        self._send(200, _head(body, "chat.completion") | {"choices": [choice], **self._usage()})

    def _stream(self, body, message):
        text, deltas = message.get("content") or "", [{"role": "assistant"}]
        deltas += [{"reasoning_content": THOUGHT}, {"content": text[:3]}, {"content": text[3:]}]
        calls = enumerate(message.get("tool_calls", ()))
        deltas += [{"tool_calls": [call | {"index": index}]} for index, call in calls]
        chunks = [{"choices": [{"index": 0, "delta": d}]} for d in deltas if all(d.values())]
        chunks.append({"choices": [{"index": 0, "delta": {}, "finish_reason": _finish(message)}]})
        if body.get("stream_options", {}).get("include_usage"):
            chunks.append({"choices": [], **self._usage()})
        head = _head(body, "chat.completion.chunk")
        events = [*(json.dumps(head | chunk) for chunk in chunks), "[DONE]"]
        self._write(200, "text/event-stream", "".join(f"data: {each}\n\n" for each in events))

    def _respond(self, body, message):
        usage = {
            "input_tokens": TOKENS_IN,
            "output_tokens": TOKENS_OUT,
            "total_tokens": TOKENS_IN + TOKENS_OUT,
        }
        usage["input_tokens_details"] = {"cached_tokens": 0, "cache_write_tokens": 0}
        usage["output_tokens_details"] = {"reasoning_tokens": 0}
        begun = {"id": f"resp_{uuid.uuid4().hex}", "object": "response", "created_at": 1}
        begun |= {"model": body["model"], "status": "in_progress", "output": [], "tools": []}
        begun |= {"tool_choice": "auto", "parallel_tool_calls": True}
        done = begun | {"status": "completed", "output": _as_items(message), "usage": usage}
        if not body.get("stream"):
            return self._send(200, done)
        events = [{"type": "response.created", "response": begun}]
        for index, item in enumerate(done["output"]):
            events += [each | {"output_index": index} for each in _events_of(item)]
        events.append({"type": "response.completed", "response": done})
        numbered = (each | {"sequence_number": n} for n, each in enumerate(events))
        text = "".join(f"event: {each['type']}\ndata: {json.dumps(each)}\n\n" for each in numbered)
        return self._write(200, "text/event-stream", text)

    def _usage(self):
        usage = {"prompt_tokens": TOKENS_IN, "completion_tokens": TOKENS_OUT}
        usage["total_tokens"] = TOKENS_IN + TOKENS_OUT
        return {"usage": usage} if self.server.gives_usage else {}

    def _send(self, status, data):
        self._write(status, "application/json", json.dumps(data))

    def _write(self, status, kind, text):
        self.send_response(status)
        self.send_header("content-type", kind)
        self.send_header("content-length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())


def _as_messages(items):
    messages = []
    for item in items:
        if item.get("type") == "function_call":
            if not (messages and "tool_calls" in messages[-1]):
                messages.append({"role": "assistant", "tool_calls": []})
            messages[-1]["tool_calls"].append({"id": item["call_id"]})
        elif item.get("type") == "function_call_output":
            messages.append(
                {"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]}
            )
        elif "role" in item:
            messages.append(item)
    return messages


def _as_items(message):
    text = {"type": "output_text", "text": message["content"], "annotations": []}
    items = [
        {"type": "function_call", "call_id": call["id"], **call["function"]}
        for call in message.get("tool_calls", ())
    ] or [{"type": "message", "role": "assistant", "content": [text]}]
    return [item | {"id": f"item_{uuid.uuid4().hex}", "status": "completed"} for item in items]


def _events_of(item):
    if item["type"] == "message":
        empty, text = {"content": []}, item["content"][0]["text"]
        delta = {"type": "response.output_text.delta", "content_index": 0, "logprobs": []}
    else:
        empty, text = {"arguments": ""}, item["arguments"]
        delta = {"type": "response.function_call_arguments.delta"}
    yield {"type": "response.output_item.added", "item": item | empty | {"status": "in_progress"}}
    yield from (delta | {"item_id": item["id"], "delta": piece} for piece in (text[:3], text[3:]))
    yield {"type": "response.output_item.done", "item": item}


def _head(body, kind):
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": kind,
        "created": 1,
        "model": body["model"],
    }


def _finish(message):
    return "tool_calls" if "tool_calls" in message else "stop"


def _problem_in(messages):
    waiting = set()
    for message in messages:
        if message["role"] == "tool":
            if message["tool_call_id"] not in waiting:
                return f"the result {message['tool_call_id']} answers no call"
            waiting.remove(message["tool_call_id"])
        elif waiting:
            break
        else:
            waiting = {call["id"] for call in message.get("tool_calls") or ()}
    return f"these calls have no result: {waiting}" if waiting else None


def text_in(message):
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(each["text"] for each in content)


def _script_in(text):
    """It may follow other words, or be a field of the input's JSON."""
    try:
        data = json.loads(text[text.index("{") :])
    except ValueError:
        return None
    if isinstance(data, dict) and "replies" not in data:
        return next(
            filter(None, (_script_in(v) for v in data.values() if isinstance(v, str))), None
        )
    return data


def _reply_to(body):
    messages = body["messages"]
    users = [at for at, m in enumerate(messages) if m["role"] == "user" and _script_in(text_in(m))]
    given, since = _script_in(text_in(messages[users[-1]])), messages[users[-1] :]
    number = sum(message["role"] == "assistant" for message in since)
    reply = given["replies"][min(number, len(given["replies"]) - 1)]
    point = f"{given['name']} model {number + 1}"
    if isinstance(reply, str):
        results = "; ".join(sorted(text_in(each) for each in since if each["role"] == "tool"))
        text = reply.replace("{results}", results).replace("{users}", str(len(users)))
        return point, {"role": "assistant", "content": text}
    calls = [
        {
            "id": f"call_{uuid.uuid4().hex[:12]}",
            "type": "function",
            "function": {"name": call["name"], "arguments": json.dumps(call["arguments"])},
        }
        for call in reply
    ]
    return point, {"role": "assistant", "content": None, "tool_calls": calls}
