"""Serve a model over HTTP, with requests batched as they arrive.

It speaks the protocols of `allennlp predict`, OpenAI's completions and Text Generation Inference.
The variable T5HEADS_API_KEY sets a bearer token. docs/serving.md has the rest.
"""

import argparse
import ipaddress
import os
import socket
import sys
from pathlib import Path

from allennlp_t5heads.commands import options
from allennlp_t5heads.errors import InputError

_TOKEN = "T5HEADS_API_KEY"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_running_model(parser)
    options.add_precision_and_limit(parser)
    parser.add_argument("--host", default="127.0.0.1", help="the address (default = %(default)s)")
    parser.add_argument(
        "--port", type=int, default=8000, help="0 takes a free one (default = %(default)s)"
    )
    parser.add_argument(
        "--no-token", action="store_true", help=f"serve other machines without {_TOKEN}"
    )
    parser.add_argument(
        "--allow-host",
        action="append",
        default=[],
        metavar="NAME",
        help="a name by which clients reach a server that has no token",
    )
    for flag, default, meaning in (
        ("--max-requests", 256, "requests accepted at a time; more get 429"),
        (
            "--batch-tokens",
            131072,
            "tokens that the running searches may hold, which bounds memory",
        ),
    ):
        options.add_count(parser, flag, meaning + " (default = %(default)s)", default=default)


def run(args: argparse.Namespace) -> None:
    if sys.version_info < (3, 11):
        raise InputError(
            "serve needs FastAPI with pydantic 2, which the classic stack cannot have. Install "
            "allennlp_t5heads under Python 3.11 or later; an archive made here works there."
        )
    from allennlp_t5heads.serving import app, limits
    from allennlp_t5heads.serving.access import Access
    from allennlp_t5heads.serving.service import Service

    token = os.environ.get(_TOKEN, "").strip()
    with _bound(args.host, args.port, bool(token) or args.no_token) as listener:
        # Connections inherit these: no delay for small writes, and an end if nobody reads.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            milliseconds = 1000 * limits.CLIENT_SECONDS
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
        # Clients learn the model's name, but not where it lies.
        name = Path(args.model).resolve().name if os.path.exists(args.model) else args.model
        access = Access(token, [args.host, *args.allow_host])
        predictor = options.load_predictor(args)
        app.serve(Service(predictor, name, access, args.max_requests, args.batch_tokens), listener)


def _bound(host: str, port: int, may_be_public: bool) -> socket.socket:
    """Before the model loads, so that a bad address shows at once. It does not listen yet."""
    if not 0 <= port < 1 << 16:
        raise InputError(f"--port is {port}, but must be from 0 to 65535.")
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda entry: entry[0])  # IPv4 first
        if not (may_be_public or ipaddress.ip_address(address[0]).is_loopback):
            raise InputError(
                f"Other machines can reach {host}. Set a token in {_TOKEN}, or add --no-token to "
                "let anyone there use the model."
            )
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Change --host or --port."
        ) from None
    return listener
