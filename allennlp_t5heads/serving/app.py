"""The routes, and the server that listens for them.

This folder has no __init__.py, so that AllenNLP's search of a plugin does not import FastAPI.
"""

import atexit
import gc
import logging
import socket
import sys
from contextlib import asynccontextmanager
from typing import Any, AsyncIterator, Callable, Dict, Type

import prometheus_client
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from allennlp_t5heads.serving import completions, limits, lines, text_generation
from allennlp_t5heads.serving.calls import Call
from allennlp_t5heads.serving.service import Exchange, Service, refusal
from allennlp_t5heads.training.stopping import signals_go_to

logger = logging.getLogger(__name__)

PROTOCOLS: Dict[str, Type[Call]] = {
    "/predict": lines.Predict,
    "/predict_batch": lines.PredictBatch,
    "/v1/completions": completions.Completions,
    "/": text_generation.AnyTask,
    "/generate": text_generation.Generate,
    "/generate_stream": text_generation.GenerateStream,
}


def application(service: Service, on_ready: Callable[[], object]) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        service.batcher.start()
        on_ready()
        yield
        service.batcher.stop()

    # FastAPI's own pages would load scripts from elsewhere, and ask for no token.
    app = FastAPI(title="t5heads", openapi_url=None, redirect_slashes=False, lifespan=lifespan)

    def post(path: str, protocol: Type[Call]) -> None:
        body = {"required": True, "content": {"application/json": {"schema": protocol.schema}}}

        @app.post(path, name=protocol.__name__, openapi_extra={"requestBody": body})
        async def answer() -> Response:
            return Exchange(service, protocol)

    for path, protocol in PROTOCOLS.items():
        post(path, protocol)

    @app.get("/health")
    async def health() -> Response:
        is_alive = service.batcher.is_alive
        return JSONResponse({"status": "ready" if is_alive else "failed"}, 200 if is_alive else 503)

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        service.access.check(request.headers)
        return JSONResponse(completions.models(service.served))

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        service.access.check(request.headers)
        return Response(service.metrics.text(), media_type=prometheus_client.CONTENT_TYPE_LATEST)

    @app.get("/openapi.json", include_in_schema=False)
    async def description(request: Request) -> Response:
        service.access.check(request.headers)
        return JSONResponse(app.openapi())

    async def refuse(request: Request, error: Any) -> Response:
        path = request.scope["path"]
        usual = completions.Completions if path.startswith("/v1/") else text_generation.Generate
        protocol = PROTOCOLS.get(path, usual)
        if isinstance(error, limits.Refusal):
            return refusal(protocol, error.status, error.message)
        message = f"{error.detail}. This server takes POST at {', '.join(PROTOCOLS)}."
        response = refusal(protocol, error.status_code, message)
        response.headers.update(error.headers or {})
        return response

    app.add_exception_handler(HTTPException, refuse)
    app.add_exception_handler(limits.Refusal, refuse)
    return app


def serve(service: Service, listener: socket.socket) -> None:
    """Until a signal comes, and then until all that was accepted has been answered."""
    host, port = listener.getsockname()[:2]
    address = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def announce() -> None:
        listener.listen()
        logger.info(f"Serving {service.served.name} at {address}")

    config = uvicorn.Config(
        application(service, announce),
        http="h11",  # It limits the size of headers.
        ws="none",
        loop="asyncio",
        log_config=None,
        log_level="error",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=75,  # Load balancers keep an idle connection for 60 seconds.
    )
    server = uvicorn.Server(config)
    # Warnings about an input quote it. An answer tells its own client instead.
    logging.getLogger("allennlp_t5heads").setLevel(logging.ERROR)
    logging.getLogger(__package__).setLevel(logging.INFO)
    gc.freeze()  # A full collection would walk the libraries' million objects between two steps.
    atexit.register(gc.unfreeze)
    sys.setswitchinterval(0.0005)  # The scheduler asks for the interpreter after each call into C.
    # uvicorn sends itself the signal again when it has finished, which must not fail the command.
    with signals_go_to(server.handle_exit):
        server.run([listener])
