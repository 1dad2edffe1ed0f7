"""A model provider on loopback that speaks OpenAI's and Anthropic's wire forms, and refuses what they refuse.

    with FakeProvider() as provider:
        provider.script(failure(429, "Slow down."), Say("Hello there"))   # in order; the last one repeats
        os.environ.update(provider.environment())

A step is a `Say`, a `Raw`, or a function from the `Request` to one of those. `provider.requests` has what arrived.
"""

import json
import re
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "operator-key-0123456789"


@dataclass
class Request:
    path: str
    headers: dict
    body: dict

    @property
    def is_anthropic(self):
        return self.path.endswith("/messages")

    @property
    def key(self):
        return self.headers.get("x-api-key") or self.headers.get("authorization", "").removeprefix("Bearer ")

    @property
    def text(self):
        return json.dumps(self.body, ensure_ascii=False)

    @property
    def is_summary(self):
        return "Summarise this conversation" in self.text


@dataclass
class Raw:
    """`end` is "close" (a clean end), "abort" (a cut connection) or "stall" (silence until the provider stops)."""

    body: str | list[str]
    status: int = 200
    headers: dict = field(default_factory=lambda: {"content-type": "text/event-stream"})
    end: str = "close"


@dataclass
class Say:
    """An answer, word by word. `calls` holds (id, name, arguments). With `finish=None` it breaks off unfinished."""

    text: str = ""
    reasoning: str = ""
    calls: list[tuple[str, str, str]] = field(default_factory=list)
    finish: str | None = "stop"
    usage: tuple[int, int] = (11, 7)
    end: str = "close"

    def as_openai(self):
        def chunk(delta, finish=None):
            choice = {"index": 0, "delta": delta, "finish_reason": finish}
            return {"id": "c1", "object": "chat.completion.chunk", "created": 1, "model": "fake", "choices": [choice]}

        frames = [chunk({"role": "assistant", "content": ""})]
        frames += [chunk({"reasoning_content": word}) for word in _words(self.reasoning)]
        frames += [chunk({"content": word}) for word in _words(self.text)]
        for index, (call_id, name, arguments) in enumerate(self.calls):
            start = {"index": index, "id": call_id, "type": "function", "function": {"name": name, "arguments": ""}}
            pieces = [{"index": index, "function": {"arguments": word}} for word in _words(arguments)]
            frames += [chunk({"tool_calls": [piece]}) for piece in (start, *pieces)]
        if self.finish:
            usage = {
                "prompt_tokens": self.usage[0],
                "completion_tokens": self.usage[1],
                "total_tokens": sum(self.usage),
            }
            frames.append(chunk({}, "tool_calls" if self.calls and self.finish == "stop" else self.finish))
            frames.append(chunk({}) | {"choices": [], "usage": usage})
        return [f"data: {_dump(frame)}\n\n" for frame in frames] + (["data: [DONE]\n\n"] if self.finish else [])

    def as_anthropic(self):
        blocks = []
        if self.reasoning:
            deltas = [{"type": "thinking_delta", "thinking": word} for word in _words(self.reasoning)]
            signature = {"type": "signature_delta", "signature": "signed"}
            blocks.append(({"type": "thinking", "thinking": "", "signature": ""}, [*deltas, signature]))
        if self.text:
            blocks.append(
                ({"type": "text", "text": ""}, [{"type": "text_delta", "text": w} for w in _words(self.text)])
            )
        for call_id, name, arguments in self.calls:
            deltas = [{"type": "input_json_delta", "partial_json": word} for word in _words(arguments)]
            blocks.append(({"type": "tool_use", "id": call_id, "name": name, "input": {}}, deltas))
        usage = {"input_tokens": self.usage[0], "output_tokens": 1}
        message = {"id": "m1", "type": "message", "role": "assistant", "model": "fake", "content": [], "usage": usage}
        frames = [{"type": "message_start", "message": message}, {"type": "ping"}]
        for index, (block, deltas) in enumerate(blocks):
            frames.append({"type": "content_block_start", "index": index, "content_block": block})
            frames += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
            frames.append({"type": "content_block_stop", "index": index})
        if self.finish:
            reasons = {"stop": "tool_use" if self.calls else "end_turn", "length": "max_tokens"}
            delta = {"stop_reason": reasons.get(self.finish, "refusal")}
            frames.append({"type": "message_delta", "delta": delta, "usage": {"output_tokens": self.usage[1]}})
            frames.append({"type": "message_stop"})
        return [f"event: {frame['type']}\ndata: {_dump(frame)}\n\n" for frame in frames]


def failure(status, message="Failed.", *, code=None, headers=None):
    body = json.dumps({"type": "error", "error": {"message": message, "type": code, "code": code}})
    return Raw(body, status, {"content-type": "application/json", **(headers or {})})


class FakeProvider:
    """`window` is in tokens of four characters; a longer request is refused."""

    def __init__(self, window=None):
        self.window = window
        self.requests = []
        self.stopping = threading.Event()
        self._steps = [Say("Hello there.")]
        self._lock = threading.Lock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.provider = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.stopping.set()
        self._server.shutdown()
        self._server.server_close()

    def script(self, *steps):
        self._steps = list(steps)

    def environment(self, key=KEY):
        urls = {"OPENAI_BASE_URL": f"{self.url}/v1", "ANTHROPIC_BASE_URL": self.url}
        return urls | {"OPENAI_API_KEY": key, "ANTHROPIC_API_KEY": key}

    def answer(self, request):
        with self._lock:
            self.requests.append(request)
            if fault := (_anthropic_fault if request.is_anthropic else _openai_fault)(request.body.get("messages", [])):
                return failure(400, fault, code="invalid_request_error")
            if self.window and len(request.text) // 4 > self.window:
                return failure(400, "prompt is too long", code="invalid_request_error")
            step = self._steps.pop(0) if len(self._steps) > 1 else self._steps[0]
        step = step(request) if callable(step) else step
        if isinstance(step, Say):
            return Raw(step.as_anthropic() if request.is_anthropic else step.as_openai(), end=step.end)
        return step


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        reply = self.server.provider.answer(Request(self.path, {k.lower(): v for k, v in self.headers.items()}, body))
        self.send_response_only(reply.status)
        for name, value in (reply.headers | {"transfer-encoding": "chunked"}).items():
            self.send_header(name, value)
        self.end_headers()
        for piece in [reply.body] if isinstance(reply.body, str) else reply.body:
            if data := piece.encode(errors="surrogateescape"):
                self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        if reply.end == "stall":
            self.server.provider.stopping.wait()
        if reply.end == "close":
            self.wfile.write(b"0\r\n\r\n")
        self.close_connection = reply.end != "close"


def _words(text):
    return re.findall(r"\s*\S+", text)


def _dump(frame):
    return json.dumps(frame, ensure_ascii=False)


def _is_object(text):
    with suppress(ValueError):
        return isinstance(json.loads(text), dict)
    return False


def _openai_fault(messages):
    waiting = set()
    for message in messages:
        calls = message.get("tool_calls", [])
        if message["role"] == "tool":
            if message["tool_call_id"] not in waiting:
                return "A tool message must answer a call in the message before it."
            waiting.remove(message["tool_call_id"])
        elif waiting:
            break
        elif not (message.get("content") or calls):
            return "A message must have content or tool calls."
        if not all(_is_object(call["function"]["arguments"]) and len(call["id"]) <= 40 for call in calls):
            return "A tool call has bad arguments or a bad id."
        waiting |= {call["id"] for call in calls}
    return "Each tool call must be followed by its result." if waiting else None


def _anthropic_fault(messages):
    if messages and [message["role"] for message in messages] != ["user", "assistant"] * (len(messages) // 2) + [
        "user"
    ]:
        return "Roles must alternate, with the user first and last."
    waiting, seen = [], set()
    for message in messages:
        content = message["content"]
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        if not blocks or any(block["type"] == "text" and not block["text"].strip() for block in blocks):
            return "Content must not be empty."
        results = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
        if sorted(results) != sorted(waiting) or any(
            block["type"] != "tool_result" for block in blocks[: len(results)]
        ):
            return "Each tool_use must have its tool_result at the start of the next message."
        waiting = [block["id"] for block in blocks if block["type"] == "tool_use"]
        for call_id in waiting:
            if call_id in seen or not re.fullmatch(r"[\w-]+", call_id, re.ASCII):
                return "Each tool_use id must be unique and well-formed."
            seen.add(call_id)
    return None
