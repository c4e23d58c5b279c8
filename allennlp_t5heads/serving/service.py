"""The life of a request in any protocol: checked, planned, batched, and answered or cancelled."""

import asyncio
import json
import logging
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, Callable, Iterable, List, Optional, Tuple, Type

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from allennlp_t5heads.data.records import parse_json
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.predictor import T5HeadsPredictor
from allennlp_t5heads.serving import limits
from allennlp_t5heads.serving.access import Access
from allennlp_t5heads.serving.batcher import Batcher, Order
from allennlp_t5heads.serving.calls import Call, Served
from allennlp_t5heads.serving.limits import Refusal
from allennlp_t5heads.serving.metrics import Metrics
from allennlp_t5heads.serving.readings import Planner, outputs_of

logger = logging.getLogger(__name__)

_STEP_TOKENS = 512
_LIGHT_BYTES = 4096  # A body this small is planned sooner than it is handed to a thread.
_CANCELLED = 499
_JSON = "application/json"
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class Service:
    """All that requests share."""

    def __init__(
        self,
        predictor: T5HeadsPredictor,
        name: str,
        access: Access,
        max_requests: int,
        batch_tokens: int,
    ) -> None:
        model = predictor.model
        scheduler = model.scheduler(model.options.batch_size)
        scheduler.room, scheduler.step_tokens = batch_tokens, _STEP_TOKENS
        self.served, self.access = Served(predictor, name), access
        self.requests, self.max_requests = 0, max_requests
        self.bytes = limits.Room(limits.QUEUED_BYTES)
        self.outputs = limits.Room(limits.QUEUED_OUTPUTS)
        self.metrics = Metrics(scheduler, lambda: self.requests)
        self.planner = Planner(predictor, scheduler)
        self.batcher = Batcher(scheduler, self.metrics)
        self.threads = ThreadPoolExecutor(4, "planner")


class Exchange(Response):
    """Answers one request, and holds its place in the queue until the answer has been taken."""

    def __init__(self, service: Service, protocol: Type[Call]) -> None:
        super().__init__()
        self._service, self._protocol = service, protocol
        self._arrival = time.monotonic()
        self._is_light = self._has_begun = self._is_gone = False
        self._order: Optional[Order] = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send, status = send, 200
        with ExitStack() as self._held:
            try:
                await self._answer(Request(scope, receive))
            except ClientDisconnect:
                status = _CANCELLED
            except Exception as error:
                status, message = _explained(error, self._protocol.invalid)
                if self._has_begun:
                    await self._write(_events([self._protocol.error(status, message)]))
                else:
                    await refusal(self._protocol, status, message)(scope, receive, send)
            if self._has_begun:  # This waits for a client that reads slowly.
                await send({"type": "http.response.body", "body": b""})
        metrics = self._service.metrics
        metrics.requests.labels(scope["path"], status).inc()
        if status == 200:
            metrics.duration.observe(time.monotonic() - self._arrival)

    async def _answer(self, request: Request) -> None:
        service = self._service
        service.access.check(request.headers)
        if service.requests >= service.max_requests:
            raise limits.full()
        service.requests += 1
        self._held.callback(lambda: setattr(service, "requests", service.requests - 1))
        body = await self._body(request)
        self._held.callback(asyncio.ensure_future(self._notice_leaving(request.receive)).cancel)

        self._is_light = len(body) <= _LIGHT_BYTES
        call = await self._run(lambda: self._protocol(_parsed(body), service.served))
        self._is_light &= not any(ask.steers for ask in call.asks)
        readings = await self._run(lambda: service.planner.readings(call.asks, call.form))
        self._take(service.outputs, sum(outputs_of(each.question) for each in readings))
        self._order = order = Order(readings, call.form, self._arrival)
        service.batcher.submit(order)
        self._held.callback(service.batcher.cancel, order)

        if call.form.stream:
            await self._stream(call, order)
        else:
            while not await self._is_done(order):
                pass
            text = await self._run(lambda: _json(call.answer(readings)))
            await self._begin({"content-type": _JSON, "content-length": len(text)})
            await self._write(text)

    async def _body(self, request: Request) -> bytes:
        # No page can send this type to another site without asking first, which we never grant.
        if request.headers.get("content-type", "").split(";")[0].strip().lower() != _JSON:
            raise Refusal(415, f'Send JSON, with the header "Content-Type: {_JSON}".')
        body = bytearray()
        size = int(request.headers.get("content-length", 0))
        try:
            async with asyncio.timeout(limits.CLIENT_SECONDS):
                if size <= limits.BODY_BYTES:
                    async for piece in request.stream():
                        body += piece
                        if (size := len(body)) > limits.BODY_BYTES:
                            break
                        self._take(self._service.bytes, len(piece))
        except TimeoutError:
            raise Refusal(408, f"The body took over {limits.CLIENT_SECONDS} seconds.") from None
        if size > limits.BODY_BYTES:
            raise Refusal(413, f"The body is over {limits.BODY_BYTES:,} bytes. Send it in parts.")
        return bytes(body)

    def _take(self, room: limits.Room, amount: int) -> None:
        room.take(amount)
        self._held.callback(room.give_back, amount)

    async def _run(self, work: Callable[[], Any]) -> Any:
        """Slow work goes to a thread, so that other requests are heard meanwhile."""
        if self._is_light:
            return work()
        run = asyncio.get_running_loop().run_in_executor
        result = await run(self._service.threads, lambda: None if self._is_gone else work())
        if self._is_gone:
            raise ClientDisconnect
        return result

    async def _notice_leaving(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._is_gone = True
        if self._order is not None:
            self._order.changed.set()

    async def _is_done(self, order: Order) -> bool:
        """Waits for news of the order."""
        await order.changed.wait()
        order.changed.clear()
        is_done = order.is_done  # first, since the other thread sets it last
        if self._is_gone:
            raise ClientDisconnect
        if order.error is not None:
            raise order.error
        return is_done

    async def _stream(self, call: Call, order: Order) -> None:
        # The last header stops nginx from holding events back.
        headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}
        sent, is_done = [0] * len(order.readings), False
        while not is_done:
            is_done = await self._is_done(order)
            events: List[Any] = []
            for index, reading in enumerate(order.readings):
                count, finish = reading.followed.progress
                if count > sent[index]:
                    tokens, sent[index] = reading.followed.tokens[sent[index] : count], count
                    events += call.events(index, reading, tokens, finish)
            events += call.last_events(order.readings) if is_done else ()
            if events and not self._has_begun:
                await self._begin({"content-type": "text/event-stream", **headers})
            if events:
                await self._write(_events(events))

    async def _begin(self, headers: dict) -> None:
        listed = [(name.encode(), str(value).encode()) for name, value in headers.items()]
        self._has_begun = True
        await self._send({"type": "http.response.start", "status": 200, "headers": listed})

    async def _write(self, body: bytes) -> None:
        await self._send({"type": "http.response.body", "body": body, "more_body": True})


def refusal(protocol: Type[Call], status: int, message: str) -> Response:
    body = _json(protocol.error(status, message))
    return Response(body, status, _HEADERS.get(status), _JSON)


def _explained(error: Exception, invalid: int) -> Tuple[int, str]:
    if isinstance(error, InputError):
        return getattr(error, "status", invalid), error.message
    # The error's message may quote a user's text, so only its type and place are logged.
    place = "".join(traceback.format_tb(error.__traceback__))
    logger.error(f"A request failed with {type(error).__name__}:\n{place}")
    return 500, "The server failed to answer. Its log says where."


def _parsed(body: bytes) -> Any:
    try:
        value = parse_json(body.decode(), "The body")
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except ValueError:  # stray bytes, half of a surrogate pair, or 1e999
        raise InputError(
            "The body must be UTF-8, with whole characters and finite numbers."
        ) from None
    return value


def _json(value: Any, as_ascii: bool = False) -> bytes:
    text = json.dumps(value, ensure_ascii=as_ascii, separators=(",", ":"))
    return text.encode(errors="backslashreplace")


def _events(events: Iterable[Any]) -> bytes:
    # In ASCII, as some clients take U+2028 for the end of a line.
    texts = (each.encode() if isinstance(each, str) else _json(each, True) for each in events)
    return b"".join(b"data: %b\n\n" % text for text in texts)
