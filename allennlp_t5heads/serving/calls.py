"""What every protocol makes of a request's body, and the checks that they share."""

import reprlib
from typing import Any, ClassVar, Dict, Iterator, List, Optional, Sequence

import pydantic

from allennlp_t5heads.data.reader import Input
from allennlp_t5heads.decoding.options import OPTIONS, refuse_unknown
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.predictor import T5HeadsPredictor
from allennlp_t5heads.serving import limits
from allennlp_t5heads.serving.readings import Ask, Form, Reading
from allennlp_t5heads.serving.transcript import Token
from allennlp_t5heads.task import SAMPLING

Json = Dict[str, Any]

_TYPES = {int: "integer", float: "number", str: "string", list: "array"}


class Served:
    """What answers say about the model."""

    def __init__(self, predictor: T5HeadsPredictor, name: str) -> None:
        tokenizer, reader = predictor.model.tokenizer, predictor.reader
        self.name, self.end = name, tokenizer.eos_id
        self.token_texts = [  # of each id, in the middle of a text
            spelling.decode(errors="backslashreplace") or token
            for spelling, token in zip(tokenizer.token_bytes(), tokenizer.spec.tokens)
        ]
        parts = [reader.parts[part] for part in (None, *reader.task.parts)]
        fields = {field for part in parts if part.template for field in part.template.fields}
        fields |= {str(part.format.source_field) for part in parts}
        self.fields = {field.split(".")[0] for field in fields}  # that its task reads from a record


class Call:
    """One request. A protocol fills in `asks` and `form`, and writes the answer."""

    schema: ClassVar[Json]  # of the body, for /openapi.json
    invalid: ClassVar[int] = 400  # the status of a bad request
    asks: List[Ask]
    form = Form()

    def __init__(self, body: Any, served: Served) -> None:
        self.served = served

    @staticmethod
    def error(status: int, message: str) -> Json:
        raise NotImplementedError

    def answer(self, readings: Sequence[Reading]) -> Any:
        raise NotImplementedError

    def events(
        self, index: int, reading: Reading, tokens: Sequence[Token], finish: Optional[str]
    ) -> Iterator[Any]:
        """A stream's events for the new `tokens` of one of its texts."""
        raise NotImplementedError

    def last_events(self, readings: Sequence[Reading]) -> Iterator[Any]:
        return iter(())


class Fields(pydantic.BaseModel):
    """A protocol's own fields. Any other must be a search option, and null is the same as none."""

    model_config = pydantic.ConfigDict(strict=True, extra="allow")
    # Fields that we cannot honour, each with the values that ask for nothing.
    neutral: ClassVar[Dict[str, list]] = {}

    @classmethod
    def read(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            raise InputError(f"Expected a JSON object, but got {reprlib.repr(body)}.")
        given = {name: value for name, value in body.items() if value is not None}
        for name in [name for name in given if name not in cls.model_fields]:
            if name not in cls.neutral:
                refuse_unknown(name[:100], cls.model_fields)
            elif given.pop(name) not in cls.neutral[name]:
                raise InputError(f"This server cannot honour {name}. Leave it out.")
        try:
            return cls.model_validate(given)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            raise InputError(f"{first['loc'][0]}: {first['msg']}.") from None

    @classmethod
    def with_options(cls) -> Json:
        schema = cls.model_json_schema()
        schema["properties"] = {**option_schemas(), **schema["properties"]}
        return {**schema, "additionalProperties": False}

    def options(self, **translated: Any) -> Json:
        """The search options among the fields, with those that the protocol names otherwise."""
        options = dict(self.model_extra or {})
        for name, value in translated.items():
            if value is not None and options.setdefault(name, value) != value:
                raise InputError(f"{name} is given twice, once by the protocol's own name for it.")
        return options


def option_schemas() -> Json:
    schemas: Json = {}
    for name, option in OPTIONS.items():
        kind = "string" if name == "target_prefixes" else _TYPES.get(option.metadata["kind"].type)
        schemas[name] = {"description": option.metadata["help"]}
        if name != "json_schema":  # which is an object or its text
            schemas[name]["type"] = kind
        if kind == "array":
            schemas[name]["items"] = {"type": "string"}
    return schemas


def ask(source: Input, options: Json, samples: bool = True) -> Ask:
    """A temperature of 0 is no sampling. A top_p of 1, which clients send unasked, is none too."""
    if options.get("temperature") == 0 and options["temperature"] is not False:
        return Ask(source, {name: options[name] for name in options if name not in SAMPLING}, False)
    if options.get("top_p") == 1 and options.get("temperature") is None:
        options = {**options, "top_p": None}
    return Ask(source, options, samples)


def stops(given: Any) -> List[str]:
    texts = [given] if isinstance(given, str) else given
    if len(texts) > limits.STOPS or not all(0 < len(text) <= limits.STOP_LENGTH for text in texts):
        raise InputError(
            f"stop may hold {limits.STOPS} texts, of 1 to {limits.STOP_LENGTH} characters each."
        )
    return texts
