"""/, /generate and /generate_stream: the protocol of Text Generation Inference."""

from typing import Any, Dict, Iterator, List, Optional, Sequence

from pydantic import ConfigDict, Field

from allennlp_t5heads.errors import InputError
from allennlp_t5heads.serving import limits
from allennlp_t5heads.serving.calls import Call, Fields, Json, Served, ask, stops
from allennlp_t5heads.serving.readings import Form, Reading
from allennlp_t5heads.serving.transcript import END, LENGTH, STOP, Token
from allennlp_t5heads.task import SAMPLING, TRANSFORMERS_NAMES

_FINISHES = {END: "eos_token", STOP: "stop_sequence", LENGTH: "length"}
_ERRORS = {401: "unauthorized", 403: "forbidden", 429: "overloaded", 500: "generation"}
_GRAMMARS = {"json": "json_schema", "json_schema": "json_schema", "regex": "regex"}


class _Body(Fields):
    model_config = ConfigDict(extra="forbid")

    inputs: str
    parameters: Dict[str, Any] = {}
    stream: bool = False


class _Parameters(Fields):
    max_new_tokens: Optional[int] = Field(None, ge=1)
    min_new_tokens: Optional[int] = Field(None, ge=0)
    num_beams: Optional[int] = Field(None, ge=1)
    do_sample: Optional[bool] = None
    stop: List[str] = []
    grammar: Optional[Dict[str, Any]] = None
    details: bool = False
    top_n_tokens: int = Field(0, ge=0, le=limits.ALTERNATIVES)
    return_full_text: bool = False

    neutral = {
        "adapter_id": [],
        "best_of": [1],
        "clean_up_tokenization_spaces": [False],
        "decoder_input_details": [False],
        "frequency_penalty": [0],
        "n_best": [1],
        "num_return_sequences": [1],
        "src_lang": [],
        "tgt_lang": [],
        "truncate": [],
        "truncation": [],
        "typical_p": [1],
        "watermark": [False],
    }


class Generate(Call):
    schema = _Body.model_json_schema()
    schema["properties"]["parameters"] = _Parameters.with_options()
    invalid = 422
    always_streams = False

    def __init__(self, body: Any, served: Served) -> None:
        super().__init__(body, served)
        body = _Body.read(body)
        # The clients for translation and summaries put the search's parameters one level down.
        given = dict(body.parameters)
        inner = given.pop("generate_parameters", None) or {}
        if not isinstance(inner, dict) or inner.keys() & given.keys():
            raise InputError("generate_parameters must be an object, and repeat no parameter.")
        self._parameters = own = _Parameters.read({**given, **inner})
        renamed = TRANSFORMERS_NAMES.keys() & _Parameters.model_fields.keys()
        translated = {TRANSFORMERS_NAMES[name]: getattr(own, name) for name in renamed}
        options = own.options(**translated, **_grammar(own.grammar))
        if own.do_sample and not options.keys() & {"temperature", "top_k"}:
            options["temperature"] = 1.0
        samples = own.do_sample is not False or bool(options.keys() & set(SAMPLING))
        self.asks = [ask(body.inputs, options, samples)]
        streams = body.stream or self.always_streams
        self.form = Form(streams, stops(own.stop), keeps_stop=True, alternatives=own.top_n_tokens)
        self._before = body.inputs if own.return_full_text else ""
        self._streamed = 0

    @staticmethod
    def error(status: int, message: str) -> Json:
        return {"error": message, "error_type": _ERRORS.get(status, "validation")}

    def answer(self, readings: Sequence[Reading]) -> Any:
        output = next(readings[0].transcripts())
        answer: Json = {"generated_text": self._before + output.text}
        if self._parameters.details:
            answer["details"] = details = self._details(readings[0], output.finish, output.tokens)
            details.update(prefill=[], tokens=list(map(self._token, output.tokens)))
            if self.form.alternatives:
                details["top_tokens"] = list(map(self._likeliest, output.tokens))
        return answer

    def events(
        self, index: int, reading: Reading, tokens: Sequence[Token], finish: Optional[str]
    ) -> Iterator[Json]:
        for token in tokens:
            self._streamed += 1
            event: Json = {"index": self._streamed, "token": self._token(token)}
            event.update(generated_text=None, details=None)
            if self.form.alternatives:
                event["top_tokens"] = self._likeliest(token)
            if finish and token is tokens[-1]:
                event["generated_text"] = self._before + reading.followed.text
                if self._parameters.details:
                    details = self._details(reading, finish, reading.followed.tokens)
                    event["details"] = {**details, "input_length": reading.source_tokens}
            yield event

    def _details(self, reading: Reading, finish: Any, tokens: Sequence[Token]) -> Json:
        seed = reading.options.seed if reading.options.samples else None
        return {"finish_reason": _FINISHES[finish], "generated_tokens": len(tokens), "seed": seed}

    def _likeliest(self, token: Token) -> List[Json]:
        texts = self.served.token_texts
        return [self._token(Token(*each, [], texts[each[0]])) for each in token.likeliest]

    def _token(self, token: Token) -> Json:
        # Clients leave special tokens out, so one that carries a document's gap is not.
        is_bare = token.text in ("", self.served.token_texts[self.served.end])
        special = token.id == self.served.end and is_bare
        return {"id": token.id, "text": token.text, "logprob": token.log_prob, "special": special}


class GenerateStream(Generate):
    always_streams = True


class AnyTask(Generate):
    """`InferenceClient` names no task, and each of its methods reads a key of its own."""

    def answer(self, readings: Sequence[Reading]) -> Any:
        answer = super().answer(readings)
        text = answer["generated_text"]
        return [{**answer, "translation_text": text, "summary_text": text}]


def _grammar(grammar: Optional[Json]) -> Json:
    if grammar is None:
        return {}
    kind, value = str(grammar.get("type")), grammar.get("value")
    if kind not in _GRAMMARS or value is None or len(grammar) > 2:
        raise InputError('grammar must be {"type": "json" or "regex", "value": ...}.')
    if kind == "json_schema" and isinstance(value, dict) and "schema" in value:
        value = value["schema"]  # beside its name
    return {_GRAMMARS[kind]: value}
