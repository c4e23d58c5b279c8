"""The `t5heads` predictor: for `allennlp predict`, and the way in from Python."""

import json
import weakref
from typing import Callable, Iterable, List, Optional

import torch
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
from allennlp_t5heads.decoding.beams import Hypothesis
from allennlp_t5heads.decoding.searcher import padded
from allennlp_t5heads.decoding.settings import adjusted
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import PathLike
from allennlp_t5heads.model import T5HeadsModel
from allennlp_t5heads.training.objective import Tokens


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
    ) -> "T5HeadsPredictor":
        """Load a hub name, a folder or an archive. `None` keeps an archive's own setting."""
        check_for_gpu(cuda_device)
        keys = {"model.precision": precision, "model.keep_sentinels": keep_sentinels}
        overrides = {key: value for key, value in keys.items() if value is not None}
        archive = open_model(name, cuda_device, overrides)
        predictor = cls(archive.model, archive.validation_dataset_reader)
        if prefix is not None:
            predictor.reader.source_prefix = prefix
        return predictor

    def generate(
        self,
        texts: Iterable[str],
        beam_size: Optional[int] = None,
        max_steps: Optional[int] = None,
        batch_size: int = 32,
    ) -> List[str]:
        """The output for each text, in input order. `None` keeps the model's own setting."""
        outputs = self.generate_quietly(texts, beam_size, max_steps, batch_size)
        self.model.notices.report()
        return outputs

    def generate_quietly(
        self,
        texts: Iterable[str],
        beam_size: Optional[int],
        max_steps: Optional[int],
        batch_size: int,
        on_finished: Optional[Callable[[], object]] = None,
    ) -> List[str]:
        """`generate` for one part of a stream: what was truncated is counted, not yet reported."""
        (texts,) = _listed(batch_size, texts=texts)
        search = adjusted(self.model.t5.beam_search, self.model.t5, beam_size, max_steps)
        encoded = self.reader.encode_sources(texts)
        sources = [ids if text.strip() else [] for text, ids in zip(texts, encoded)]
        hypotheses = self.model.search(sources, search, batch_size, False, on_finished)
        return self.model.texts([hypothesis.tokens for hypothesis in hypotheses])

    @torch.no_grad()
    def score(
        self, sources: Iterable[str], targets: Iterable[str], batch_size: int = 32
    ) -> List[float]:
        """Each target's summed log-probability given its source, the end token included."""
        sources, targets = _listed(batch_size, sources=sources, targets=targets)
        if len(sources) != len(targets):
            raise InputError(f"There are {len(sources)} sources but {len(targets)} targets.")
        sides = self.reader.encode_sources(sources), self.reader.encode_targets(targets)
        order = sorted(range(len(sources)), key=lambda row: len(sides[0][row]))
        device = self.model.t5.lm_head.weight.device
        scores = torch.zeros(len(order), dtype=torch.float64)
        for start in range(0, len(order), batch_size):
            rows = order[start : start + batch_size]
            source, target = (Tokens(*padded([ids[row] for row in rows], device)) for ids in sides)
            scores[rows] = -self.model.losses(source, target).surprisals.cpu().double().sum(1)
        return scores.tolist()

    def attention(self, source: str, target: Optional[str] = None) -> AttentionMaps:
        """Every head's weights, for the given target or else the model's own output."""
        (source_ids,) = self.reader.encode_sources([source])
        check_length("source", source_ids)
        module = self.model.t5
        if target is None:
            max_steps = min(module.beam_search.max_steps, MAX_TOKENS)
            search = adjusted(module.beam_search, module, None, max_steps)
            target_ids = self.model.search([source_ids], search)[0].tokens
            self.model.notices.report()
        else:
            (target_ids,) = self.reader.encode_targets([target])
        return attention_maps(module, self.model.tokenizer, source_ids, target_ids)

    def load_line(self, line: str) -> JsonDict:
        try:
            return json.loads(line.lstrip("\ufeff"))
        except ValueError as error:
            raise InputError(
                f'An input line is not JSON such as {{"source": "..."}} ({error}): '
                f"{line.strip()[:80]!r}. For other formats, add --use-dataset-reader."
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
        for output in self.model.forward_on_instances(sources):
            best = Hypothesis.ending_at(
                self.model.t5.eos_token_id,
                output["predictions"].tolist(),
                float(output["predicted_log_probs"]),
            )
            results.append(
                {
                    "predicted_text": output["predicted_text"],
                    "predictions": best.tokens,
                    "predicted_log_probs": best.score,
                    "truncated": best.truncated,
                }
            )
        return results


def _listed(batch_size: int, **arguments: Iterable[str]) -> List[List[str]]:
    """Each argument as a checked list, so that a generator or an open file works too."""
    lists = []
    if batch_size < 1:
        raise InputError(f"batch_size is {batch_size}, but must be at least 1.")
    for name, texts in arguments.items():
        if isinstance(texts, str):
            raise InputError(f"{name} must be a list of texts, not one text: put it in brackets.")
        lists.append(list(texts))
        for index, text in enumerate(lists[-1]):
            if not isinstance(text, str):
                raise InputError(f"{name}[{index}] is {text!r}, which is not a text.")
    return lists
