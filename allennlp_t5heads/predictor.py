"""The `t5heads` predictor: for `allennlp predict`, and the way in from Python."""

import json
import weakref
from numbers import Real
from typing import Any, Dict, Iterable, Iterator, List, Optional, Sequence

from allennlp.common.util import JsonDict
from allennlp.data import DatasetReader, Instance
from allennlp.models import Model
from allennlp.predictors import Predictor

from allennlp_t5heads.analysis.attention_maps import (
    MAX_TOKENS,
    AttentionMaps,
    attention_maps,
    check_length,
)
from allennlp_t5heads.answers import Answer, Question, needs_whole_source, output_line
from allennlp_t5heads.checkpoints import open_model
from allennlp_t5heads.compat.devices import require_device
from allennlp_t5heads.data.frames import is_frame
from allennlp_t5heads.data.pairs import Pair, Prompt
from allennlp_t5heads.data.reader import Input, T5HeadsReader
from allennlp_t5heads.data.records import parse_json
from allennlp_t5heads.decoding.jobs import Output
from allennlp_t5heads.decoding.options import SearchOptions, for_stream
from allennlp_t5heads.decoding.sampling import Seeds
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import PathLike
from allennlp_t5heads.model import T5HeadsModel
from allennlp_t5heads.task import KEYS


@Predictor.register("t5heads")
class T5HeadsPredictor(Predictor):
    def __init__(self, model: Model, dataset_reader: DatasetReader, frozen: bool = True) -> None:
        if not isinstance(model, T5HeadsModel):
            raise InputError("The t5heads predictor needs a model of type t5heads or t5.")
        if isinstance(dataset_reader, T5HeadsReader):
            reader = dataset_reader = dataset_reader.for_prediction()
        else:  # The stock reader still reads files, and ours reads texts.
            reader = T5HeadsReader(
                model.model_name,
                source_prefix=getattr(dataset_reader, "_source_prefix", None),
                source_max_tokens=getattr(dataset_reader, "_source_max_tokens", None),
                target_max_tokens=getattr(dataset_reader, "_target_max_tokens", None),
                split="none",
            ).for_prediction()
        super().__init__(model, dataset_reader, frozen)
        self.model, self.reader = model, reader
        model.check_tokenizer(reader.tokenizer.fingerprint)
        # `allennlp predict` does not say when it has finished.
        weakref.finalize(self, model.notices.report)

    @classmethod
    def load(
        cls,
        name: PathLike,
        precision: Optional[str] = None,
        cuda_device: int = -1,
        prefix: Optional[str] = None,
        keep_sentinels: Optional[bool] = None,
        source_max_tokens: Optional[int] = None,
        **task: Any,
    ) -> "T5HeadsPredictor":
        """Load a hub name, a folder or an archive. What is left out stays as the model has it.

        `task` holds the task's keys, such as `source_template`. There, None removes a setting.
        It may also name the records' `source_field`.
        """
        for key in task.keys() - {*KEYS, "source_field"}:
            raise InputError(f"{key} is not a key of a task. They are {', '.join(KEYS)}.")
        if prefix is not None:
            task["source_prefix"] = prefix
        if task.get("source_template"):
            task.setdefault("source_field", None)
        require_device(cuda_device)
        keys = {"model.precision": precision, "model.keep_sentinels": keep_sentinels}
        overrides = {key: value for key, value in keys.items() if value is not None}
        archive = open_model(name, cuda_device, overrides)
        predictor = cls(archive.model, archive.validation_dataset_reader)
        reader = predictor.reader.updated(**task)
        if "split" in task:
            reader = reader.with_every_part(split=task["split"])
        if source_max_tokens is not None:
            reader = reader.with_every_part(source_max_tokens=source_max_tokens)
        predictor.reader = predictor._dataset_reader = reader
        return predictor

    @property
    def kernels(self) -> str:
        """What runs the model now: "avx512", "avx2", "neon", "portable" or "torch"."""
        return self.model.scheduler(1).runner.kernels

    def questions(
        self, texts: Iterable[Input], options: SearchOptions, ranks_labels: bool = False
    ) -> List[Question]:
        """What to search for each text or record. `model.answer` answers them together."""
        prompts = self.reader.prompts(self._pairs("texts", texts), not needs_whole_source(options))
        return self.model.questions(prompts, options, ranks_labels)

    def search(self, texts: Iterable[Input], **options: Any) -> List[List[Output]]:
        """Each text's outputs, best first. docs/predicting.md lists the options."""
        asked = self.questions(texts, self.model.search_options(**options))
        return [answer.outputs for answer in self._answer(asked)]

    def generate(
        self,
        texts: Iterable[Input],
        beam_size: Optional[int] = None,
        max_steps: Optional[int] = None,
        batch_size: Optional[int] = None,
        **options: Any,
    ) -> List[str]:
        """The best output for each text. An option of `None` keeps the model's own setting."""
        options.update(beam_size=beam_size, max_steps=max_steps, batch_size=batch_size)
        return [outputs[0].text for outputs in self.search(texts, **options)]

    def stream(self, text: Input, **options: Any) -> Iterator[str]:
        """The greedy or sampled output, in pieces of text as they are written."""
        settings = self.model.search_options(**for_stream(options))
        scheduler, seeds = self.model.scheduler(settings.batch_size), Seeds()
        (question,) = self.questions([text], settings)
        jobs = [scheduler.add(request, seeds) for request in question.requests]

        def pieces() -> Iterator[str]:
            given = 0
            while scheduler:
                for job in scheduler.step():
                    if job.error is not None:
                        raise job.error
                certain = question.certain_text(scheduler, jobs)
                if len(certain) > given:
                    yield certain[given:]
                    given = len(certain)
            answer = question.answer([job.outputs for job in jobs])
            self.model.notices.observe([answer.outputs], settings)
            self.model.notices.report()

        return pieces()

    def classify(
        self, texts: Iterable[Input], labels: Optional[Iterable[str]] = None, batch_size: int = 32
    ) -> List[Dict[str, float]]:
        """Each label's probability among `labels`, which default to those of the text's task."""
        choices = None if labels is None else _listed("labels", labels)
        options = self.model.search_options(choices=choices or None, batch_size=batch_size)
        prompts = []
        for ids, about in self.reader.prompts(self._pairs("texts", texts)):
            own = about["choices"] or options.choices or about["labels"]
            if not own or choices == []:
                raise InputError("classify needs labels to choose among, as in ['yes', 'no'].")
            own = own if isinstance(own, dict) else dict(zip(own, own))
            prompts.append(Prompt(ids, {**about, "labels": own, "blank": False}))
        asked = self.model.questions(prompts, options.unsampled(), ranks_labels=True)
        return [answer.probabilities or {} for answer in self._answer(asked)]

    def score(
        self, sources: Iterable[Input], targets: Iterable[Any], batch_size: int = 32
    ) -> List[float]:
        """Each whole target's summed log-probability given its source, with the end token."""
        pairs = self._pairs("sources", sources)
        has_labels = all(self.reader.parts[pair.part].task.target_labels for pair in pairs)
        targets = _listed("targets", targets, *[Real] * has_labels)
        if len(pairs) != len(targets):
            raise InputError(f"There are {len(pairs)} sources but {len(targets)} targets.")
        pairs = list(map(self.reader.with_target, pairs, targets))
        return [output.score for output in self.score_pairs(pairs, batch_size)]

    def score_pairs(self, pairs: Sequence[Pair], batch_size: int) -> List[Output]:
        """Each pair's first reference, as an output."""
        options = SearchOptions().updated(batch_size=batch_size)
        rows = zip(self.reader.prompts(pairs), self.reader.target_ids(pairs, whole=True))
        asked = [Question(prompt, options, target=target) for prompt, target in rows]
        return [answer.outputs[0] for answer in self._answer(asked)]

    def attention(self, source: Input, target: Optional[str] = None) -> AttentionMaps:
        """Every head's weights, for the given target or else the model's own output."""
        pair = self.reader.to_pair(source)
        (prompt,) = self.reader.prompts([pair])
        check_length("source", prompt.ids)
        if target is None:
            max_steps = min(self.model.options.max_steps, MAX_TOKENS)
            asked = self.model.questions([prompt], self.model.search_options(max_steps=max_steps))
            target, target_ids = self._answer(asked)[0].outputs[0][:2]
        else:
            pair = self.reader.with_target(pair, target)
            target, (target_ids,) = pair.references[0], self.reader.target_ids([pair], True)
        texts = "".join(self.reader.parts[pair.part].segments(pair)), target
        return attention_maps(self.model.t5, self.model.tokenizer, [*prompt.ids], target_ids, texts)

    def _pairs(self, name: str, texts: Iterable[Input]) -> List[Pair]:
        if is_frame(texts):
            return self.reader.frame_pairs(texts, f"In {name}")
        texts = _listed(name, texts, dict, Pair)
        place = f"In {name}" if len(texts) > 1 else ""
        return [self.reader.to_pair(text, place, line) for line, text in enumerate(texts, 1)]

    def _answer(self, asked: Sequence[Question]) -> List[Answer]:
        found = self.model.answer(asked)
        self.model.notices.report()
        return found

    def load_line(self, line: str) -> JsonDict:
        try:
            return parse_json(line, "An input line")
        except InputError as error:
            raise InputError(
                f'{error.message} Write {{"source": "..."}} on each line, or for other formats add '
                "--use-dataset-reader."
            ) from error

    def dump_line(self, outputs: JsonDict) -> str:
        return json.dumps(outputs, ensure_ascii=False) + "\n"

    def _json_to_instance(self, json_dict: JsonDict) -> Instance:
        return self.reader.text_to_instance(json_dict)

    def predict_instance(self, instance: Instance) -> JsonDict:
        return self.predict_batch_instance([instance])[0]

    def predict_batch_instance(self, instances: List[Instance]) -> List[JsonDict]:
        for instance in instances:
            self._dataset_reader.apply_token_indexers(instance)
        # Targets would only cost a loss, and rows that have one cannot batch with rows that don't.
        sources = [
            Instance({key: field for key, field in instance.items() if key != "target_tokens"})
            for instance in instances
        ]
        results = []
        for instance, output in zip(instances, self.model.forward_on_instances(sources)):
            tokens, end = output["predictions"].tolist(), self.model.t5.eos_token_id
            about = getattr(instance.fields.get("metadata"), "metadata", {})
            length = tokens.index(end) + 1 if end in tokens else None
            output.update(
                predictions=tokens[: output.get("prediction_lengths", length)],
                predicted_log_probs=float(output["predicted_log_probs"]),
                truncated=bool(output.get("truncated", end not in tokens)),
            )
            results.append(output_line(output, about))
        return results


def _listed(name: str, texts: Iterable[Any], *other_types: type) -> List[Any]:
    """`texts` as a checked list, so that a generator or an open file works too."""
    if isinstance(texts, (str, dict)):
        raise InputError(f"{name} must be a list of texts, not one text: put it in brackets.")
    if hasattr(texts, "columns"):  # It would give its columns' names.
        raise InputError(f"{name} must be a list of texts, not a table: give one of its columns.")
    texts = list(texts)
    for index, text in enumerate(texts):
        if not isinstance(text, (str, *other_types)):
            raise InputError(f"{name}[{index}] is {text!r}, which is not a text.")
    return texts
