"""Serves a script on loopback, from a thread of its own."""

import asyncio
import inspect
import socket
import threading
from concurrent.futures import Future
from functools import partial
from typing import Protocol, Self

import msgspec
from aiohttp import web

from termyard.store.events import Message, Tool, Usage
from termyard.testing.rules import AFTER_THINKING, Json, Numbered, Rejected, check_conversation, require
from termyard.testing.script import Answer, Call, Fault, Request, Respond
from termyard.testing.wires import chat, gemini, messages, responses

_KEY = "scripted-server-key"
_BACKLOG = 4096


class _Wire(Protocol):
    NAME: str
    PATH: str

    def read(self, body: Json) -> tuple[list[Message], list[Tool]]: ...

    def write(self, model: str, answer: Answer, calls: Numbered, usage: Usage) -> Json: ...


_WIRES: tuple[_Wire, ...] = (chat, responses, messages, gemini)


class ScriptedServer:
    """`respond` runs on the server's thread, and may be async. What it raises is raised again on exit."""

    url: str

    def __init__(self, respond: Respond) -> None:
        self.requests: list[Request] = []
        self.peak_in_flight = 0
        self._in_flight = 0
        self._respond = respond
        self._error: BaseException | None = None
        self._stop: Future[None] = Future()

    @property
    def env(self) -> dict[str, str]:
        """Variables that point every built-in provider here, with a dummy key."""
        urls = ("ANTHROPIC_BASE_URL", "GEMINI_BASE_URL", "GOOGLE_GEMINI_BASE_URL")
        keys = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY", "GOOGLE_API_KEY")
        return {
            "OPENAI_BASE_URL": f"{self.url}/v1",
            **dict.fromkeys(urls, self.url),
            **dict.fromkeys(keys, _KEY),
        }

    def __enter__(self) -> Self:
        # It listens from here on, so an early caller waits in the backlog until the thread is up.
        listener = socket.create_server(("127.0.0.1", 0), backlog=_BACKLOG)
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve(listener)), daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set_result(None)
        self._thread.join()
        if self._error:
            raise self._error

    async def _serve(self, listener: socket.socket) -> None:
        app = web.Application(client_max_size=1 << 30)
        app.add_routes(web.post(wire.PATH, partial(self._handle, wire)) for wire in _WIRES)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.05)
        with listener:
            await runner.setup()
            try:
                await web.SockSite(runner, listener, backlog=_BACKLOG).start()
                await asyncio.wrap_future(self._stop)
            finally:
                await runner.cleanup()

    async def _handle(self, wire: _Wire, http: web.Request) -> web.Response:
        data = await http.read()
        try:
            request = _read(wire, http, data)
        except Rejected as error:
            return _send(_bad_request(str(error)))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            return _send(_bad_request(f"the request is malformed: {error!r}"))
        self.requests.append(request)
        self._in_flight += 1
        self.peak_in_flight = max(self.peak_in_flight, self._in_flight)
        try:
            return await self._answer(wire, request, len(data))
        except asyncio.CancelledError:
            raise
        except BaseException as error:  # pytest.fail raises no Exception.
            self._error = self._error or error
            return _send(_bad_request(f"the script raised {type(error).__name__}"))
        finally:
            self._in_flight -= 1

    async def _answer(self, wire: _Wire, request: Request, size: int) -> web.Response:
        outcome = self._respond(request)
        match await outcome if inspect.isawaitable(outcome) else outcome:
            case Fault() as fault:
                return _send(fault)
            case str(text):
                answer = Answer(text)
            case Call() as call:
                answer = Answer(calls=(call,))
            case Answer() as answer:
                await asyncio.sleep(answer.delay)
            case other:
                raise TypeError(f"A script returns a str, Call, Answer or Fault, not {other!r}.")
        mark = AFTER_THINKING if answer.thinking else ""
        calls = [(f"call_{request.turn}_{n}{mark}", call) for n, call in enumerate(answer.calls)]
        written = len(answer.text) + sum(len(str(call.arguments)) for call in answer.calls)
        usage = answer.usage or Usage(size // 4, written // 4 + 1)
        return web.json_response(wire.write(request.model, answer, calls, usage))


def _read(wire: _Wire, http: web.Request, data: bytes) -> Request:
    headers = http.headers
    key = headers.get("authorization", "").removeprefix("Bearer ")
    key = key or headers.get("x-api-key") or headers.get("x-goog-api-key", "")
    require(key, "the request has no key")
    require(http.content_type == "application/json", "the content type must be application/json")
    body = msgspec.json.decode(data, type=Json)  # Unlike `json`, it rejects lone surrogates.
    require(not body.get("stream"), "this server does not stream")
    conversation, tools = wire.read(body)
    check_conversation(conversation)
    model = http.match_info.get("model") or body["model"]
    return Request(wire.NAME, model, tuple(conversation), tuple(tools), body, key)


def _bad_request(problem: str) -> Fault:
    return Fault(400, {"type": "error", "error": {"type": "invalid_request_error", "message": problem}})


def _send(fault: Fault) -> web.Response:
    if isinstance(fault.body, str):
        return web.Response(status=fault.status, text=fault.body, headers=fault.headers)
    return web.json_response(fault.body, status=fault.status, headers=fault.headers)
