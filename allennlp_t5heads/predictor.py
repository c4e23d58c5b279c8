"""The `t5heads` predictor: for `allennlp predict`, and the way in from Python."""

import dataclasses
import json
import weakref
from typing import Any, Dict, Iterable, Iterator, List, Optional, Sequence, Union

from allennlp.common.checks import check_for_gpu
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
from allennlp_t5heads.checkpoints import open_model
from allennlp_t5heads.data.reader import T5HeadsReader
from allennlp_t5heads.data.records import parse_json
from allennlp_t5heads.decoding.jobs import Output, Request
from allennlp_t5heads.decoding.options import SearchOptions
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import PathLike
from allennlp_t5heads.layers.batches import IdLists
from allennlp_t5heads.model import T5HeadsModel, probabilities

Source = Union[str, Dict[str, Any]]  # a text, or the fields of an input line

_OPTIONAL_KEYS = ("label_probabilities", "n_best")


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
    ) -> "T5HeadsPredictor":
        """Load a hub name, a folder or an archive. `None` keeps an archive's own setting."""
        check_for_gpu(cuda_device)
        keys = {"model.precision": precision, "model.keep_sentinels": keep_sentinels}
        overrides = {key: value for key, value in keys.items() if value is not None}
        archive = open_model(name, cuda_device, overrides)
        predictor = cls(archive.model, archive.validation_dataset_reader)
        if prefix is not None:
            predictor.reader.source_prefix = prefix
        if source_max_tokens is not None:
            predictor.reader.source_max_tokens = source_max_tokens
        return predictor

    def search(self, texts: Iterable[Source], **options: Any) -> List[List[Output]]:
        """Each text's outputs, best first. docs/predicting.md lists the options."""
        return self._search(self.requests(texts, self.model.search_options(**options)))

    def generate(
        self,
        texts: Iterable[Source],
        beam_size: Optional[int] = None,
        max_steps: Optional[int] = None,
        batch_size: Optional[int] = None,
        **options: Any,
    ) -> List[str]:
        """The best output for each text. An option of `None` keeps the model's own setting."""
        settings = self.model.search_options(
            beam_size=beam_size, max_steps=max_steps, batch_size=batch_size, **options
        )
        return [outputs[0].text for outputs in self._search(self.requests(texts, settings))]

    def stream(self, text: Source, **options: Any) -> Iterator[str]:
        """The greedy or sampled output, in pieces of text as they are written."""
        for name in ("beam_size", "n_best"):
            if options.setdefault(name, 1) not in (None, 1):
                raise InputError(f"{name} is {options[name]}, but a stream has one output.")
        settings = self.model.search_options(**{**options, "beam_size": 1, "n_best": 1})
        scheduler = self.model.scheduler(1)
        job = scheduler.add(*self.requests([text], settings))

        def pieces() -> Iterator[str]:
            yield from scheduler.stream(job)
            self.model.notices.observe([job.outputs], settings)
            self.model.notices.report()

        return pieces()

    def classify(
        self, texts: Iterable[Source], labels: Optional[Iterable[str]] = None, batch_size: int = 32
    ) -> List[Dict[str, float]]:
        """Each label's probability among `labels`, which default to the reader's target_labels."""
        labels = _listed("labels", (self.reader.labels or []) if labels is None else labels)
        if not labels:
            raise InputError("classify needs labels to choose among, as in ['yes', 'no'].")
        labels = list(dict.fromkeys(labels))
        sources = self.reader.encode_sources(_listed("texts", texts, dict))
        options = SearchOptions().updated(choices=labels, batch_size=batch_size)
        found = self.model.search([Request(ids, options, ranks_all=True) for ids in sources])
        return [probabilities(outputs, labels) for outputs in found]

    def score(
        self, sources: Iterable[Source], targets: Iterable[str], batch_size: int = 32
    ) -> List[float]:
        """Each target's summed log-probability given its source, the end token included."""
        sources, targets = _listed("sources", sources, dict), _listed("targets", targets)
        if len(sources) != len(targets):
            raise InputError(f"There are {len(sources)} sources but {len(targets)} targets.")
        sides = self.reader.encode_sources(sources), self.reader.encode_targets(targets)
        return self.score_ids(*sides, batch_size)

    def score_ids(self, sources: IdLists, targets: IdLists, batch_size: int) -> List[float]:
        options = SearchOptions().updated(batch_size=batch_size)
        requests = [Request(source, options, target) for source, target in zip(sources, targets)]
        return [output.score for (output,) in self.model.search(requests)]

    def attention(self, source: str, target: Optional[str] = None) -> AttentionMaps:
        """Every head's weights, for the given target or else the model's own output."""
        (source_ids,) = self.reader.encode_sources([source])
        check_length("source", source_ids)
        if target is None:
            max_steps = min(self.model.options.max_steps, MAX_TOKENS)
            options = self.model.search_options(max_steps=max_steps)
            target_ids = self._search([Request(source_ids, options)])[0][0].tokens
        else:
            (target_ids,) = self.reader.encode_targets([target])
        return attention_maps(self.model.t5, self.model.tokenizer, source_ids, target_ids)

    def requests(self, texts: Iterable[Source], options: SearchOptions) -> List[Request]:
        """What the search needs to know of each text."""
        pairs = list(map(self.reader.to_pair, _listed("texts", texts, dict)))
        sources, requests = self.reader.encode_sources(pairs), []
        for pair, ids, own in zip(pairs, sources, options.for_each(len(pairs))):
            own = dataclasses.replace(
                own,
                choices=pair.choices or own.choices or self.reader.labels_for(pair) or None,
                target_prefixes=pair.target_prefix or own.target_prefixes,
            )
            requests.append(
                Request(
                    ids if pair.source.strip() else [],
                    own,
                    keep_sentinels=self.model.keep_sentinels,
                )
            )
        return requests

    def _search(self, requests: Sequence[Request]) -> List[List[Output]]:
        found = self.model.search(requests)
        if requests:
            self.model.notices.observe(found, requests[0].options)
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
        return self.reader.json_to_instance(json_dict)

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
            results.append(
                {
                    **about.get("carried", {}),
                    "predicted_text": output["predicted_text"],
                    "predictions": tokens[: tokens.index(end) + 1] if end in tokens else tokens,
                    "predicted_log_probs": float(output["predicted_log_probs"]),
                    "truncated": end not in tokens,
                    **{key: output[key] for key in _OPTIONAL_KEYS if output.get(key)},
                }
            )
        return results


def _listed(name: str, texts: Iterable[Any], other_type: type = str) -> List[Any]:
    """`texts` as a checked list, so that a generator or an open file works too."""
    if isinstance(texts, (str, dict)):
        raise InputError(f"{name} must be a list of texts, not one text: put it in brackets.")
    texts = list(texts)
    for index, text in enumerate(texts):
        if not isinstance(text, (str, other_type)):
            raise InputError(f"{name}[{index}] is {text!r}, which is not a text.")
    return texts
