"""/v1/completions and /v1/models: OpenAI's protocol."""

import time
import uuid
from typing import Any, Dict, Iterator, List, Optional, Sequence, Union

from pydantic import Field

from allennlp_t5heads.errors import InputError
from allennlp_t5heads.serving import limits
from allennlp_t5heads.serving.calls import Call, Fields, Json, Served, ask, stops
from allennlp_t5heads.serving.readings import Form, Reading
from allennlp_t5heads.serving.transcript import END, LENGTH, STOP, Token

_FINISHES = {None: None, END: "stop", STOP: "stop", LENGTH: "length"}
_ERRORS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class _Body(Fields):
    prompt: Union[str, List[str]]
    model: str = ""  # Clients must send one. There is one model, so it chooses nothing.
    user: str = ""
    max_tokens: Optional[int] = Field(None, ge=1)
    n: Optional[int] = Field(None, ge=1)
    best_of: Optional[int] = None
    stop: Union[str, List[str]] = []
    logprobs: Optional[int] = Field(None, ge=0, le=limits.ALTERNATIVES)
    stream: bool = False
    stream_options: Dict[str, bool] = {}

    neutral = {
        "echo": [False],
        "suffix": [""],
        "frequency_penalty": [0],
        "presence_penalty": [0],
        "logit_bias": [{}],
    }


class Completions(Call):
    schema = _Body.with_options()

    def __init__(self, body: Any, served: Served) -> None:
        super().__init__(body, served)
        self._body = body = _Body.read(body)
        if body.best_of not in (None, 1, body.n):
            raise InputError("This server cannot honour best_of. Use beam_size.")
        for name, value in body.stream_options.items():
            if value and name != "include_usage":
                raise InputError(f"This server cannot honour stream_options.{name[:100]}.")
        prompts = [body.prompt] if isinstance(body.prompt, str) else body.prompt
        if not prompts:
            raise InputError("prompt is an empty list. Send one or more texts.")
        first = ask("", body.options(max_steps=body.max_tokens, n_best=body.n))
        self.asks = [first._replace(source=prompt) for prompt in prompts]
        self.form = Form(body.stream, stops(body.stop), alternatives=body.logprobs or 0)
        self._head = {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": served.name,
        }

    @staticmethod
    def error(status: int, message: str) -> Json:
        kind = _ERRORS.get(status, "server_error" if status >= 500 else "invalid_request_error")
        return {"error": {"message": message, "type": kind, "param": None, "code": None}}

    def answer(self, readings: Sequence[Reading]) -> Json:
        outputs = [each for reading in readings for each in reading.transcripts()]
        choices = [self._choice(n, each.tokens, each.finish) for n, each in enumerate(outputs)]
        written = sum(len(each.tokens) for each in outputs)
        return {**self._head, "choices": choices, "usage": _usage(readings, written)}

    def events(
        self, index: int, reading: Reading, tokens: Sequence[Token], finish: Optional[str]
    ) -> Iterator[Json]:
        yield {**self._head, "choices": [self._choice(index, tokens, finish)]}

    def last_events(self, readings: Sequence[Reading]) -> Iterator[Any]:
        if self._body.stream_options.get("include_usage"):
            written = sum(len(reading.followed.tokens) for reading in readings)
            yield {**self._head, "choices": [], "usage": _usage(readings, written)}
        yield "[DONE]"

    def _choice(self, index: int, tokens: Sequence[Token], finish: Optional[str]) -> Json:
        logprobs = None
        if self._body.logprobs is not None:
            logprobs = {
                "tokens": [token.text for token in tokens],
                "token_logprobs": [token.log_prob for token in tokens],
                "top_logprobs": list(map(self._likeliest, tokens)),
                "text_offset": [token.offset for token in tokens],
            }
        text, reason = "".join(token.text for token in tokens), _FINISHES[finish]
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason}

    def _likeliest(self, token: Token) -> Dict[str, Optional[float]]:
        """With the token that was written, whether or not it is among them."""
        others = [each for each in token.likeliest[::-1] if each[0] != token.id]
        named = {self.served.token_texts[number]: log_prob for number, log_prob in others}
        ranked = {**named, token.text: token.log_prob}.items()
        return dict(sorted(ranked, key=lambda entry: -(entry[1] or 0)))


def _usage(readings: Sequence[Reading], written: int) -> Json:
    read = sum(reading.source_tokens for reading in readings)
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def models(served: Served) -> Json:
    model = {"id": served.name, "object": "model", "created": 0, "owned_by": "t5heads"}
    return {"object": "list", "data": [model]}
