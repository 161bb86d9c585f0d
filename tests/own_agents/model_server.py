"""A scripted server of OpenAI's chat API, which the frameworks reach with their real clients.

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
        self.server.requests.append(body)
        if problem := _problem_in(body["messages"]):
            return self._send(400, {"error": {"message": problem}})
        point, message = _reply_to(body)
        self.server.reach(point)
        if self.server.failing[point] > 0:
            self.server.failing[point] -= 1
            return self._send(500, {"error": {"message": "the model broke"}})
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
    """It may be a field of the input's JSON."""
    try:
        data = json.loads(text)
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
