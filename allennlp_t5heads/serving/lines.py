"""/predict and /predict_batch: lines of `allennlp predict`, as allennlp-server took them."""

import reprlib
from typing import Any, Sequence

from allennlp_t5heads.answers import output_line
from allennlp_t5heads.data.grammars import GRAMMARS
from allennlp_t5heads.decoding.options import OPTIONS
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.serving.calls import Call, Json, Served, option_schemas
from allennlp_t5heads.serving.readings import Ask, Form, Reading


class PredictBatch(Call):
    _line: Json = {
        "type": "object",
        "properties": {"source": {"type": "string"}, **option_schemas()},
    }
    schema = {"type": "array", "items": _line}
    form = Form(is_line=True)

    def __init__(self, body: Any, served: Served) -> None:
        super().__init__(body, served)
        if not isinstance(body, list):
            raise InputError("Send a list of lines, or one line to /predict.")
        self.asks = list(map(self._ask, body))

    def _ask(self, line: Any) -> Ask:
        if not isinstance(line, dict):
            raise InputError(f'A line is like {{"source": "..."}}, not {reprlib.repr(line)}.')
        # The reader knows these from lines already, as it does a field of the task by any name.
        names = (line.keys() & OPTIONS.keys()) - {"choices", *GRAMMARS, *self.served.fields}
        record = {key: value for key, value in line.items() if key not in names}
        return Ask(record, {name: line[name] for name in names})

    @staticmethod
    def error(status: int, message: str) -> Json:
        return {"message": message, "error": message}  # allennlp-server's key, and everyone else's

    def answer(self, readings: Sequence[Reading]) -> Any:
        return [output_line(each.answer().fields(), each.question.about) for each in readings]


class Predict(PredictBatch):
    schema = PredictBatch._line

    def __init__(self, body: Any, served: Served) -> None:
        super().__init__([body], served)

    def answer(self, readings: Sequence[Reading]) -> Any:
        return super().answer(readings)[0]
