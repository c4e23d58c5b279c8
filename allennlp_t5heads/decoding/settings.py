"""Search options from a model's `beam_search` block and a checkpoint's generation_config.json."""

import copy
import dataclasses
import logging
from typing import Any, Dict, Mapping, Optional

from allennlp.common import Params
from allennlp.data import Vocabulary
from allennlp.nn import beam_search as stock
from allennlp.nn.beam_search import BeamSearch, FinalSequenceScorer
from torch import Tensor

from allennlp_t5heads.decoding.grammar_source import in_required_order
from allennlp_t5heads.decoding.options import ALLENNLPS, OPTIONS, SearchOptions, refuse_unknown
from allennlp_t5heads.errors import InputError, warn_once
from allennlp_t5heads.modules.encoder_decoder import EncoderDecoder
from allennlp_t5heads.task import SAMPLING, TRANSFORMERS_NAMES

logger = logging.getLogger(__name__)

_PER_TOKEN = "length-normalized-sequence-log-prob"
_PARTS = ("type", "per_node_beam_size", "final_sequence_scorer", "constraints", "sampler")
_STOCK_SAMPLERS = {
    stock.MultinomialSampler: "multinomial",
    stock.TopKSampler: "top-k",
    stock.TopPSampler: "top-p",
    stock.GumbelSampler: "gumbel",
}
_TOKEN_KEYS = ("bos_token_id", "decoder_start_token_id", "eos_token_id", "pad_token_id")
_BOOKKEEPING = ("transformers_version", "_from_model_config", "use_cache", *_TOKEN_KEYS)


@FinalSequenceScorer.register("gnmt")
class GnmtScorer(FinalSequenceScorer):
    """log P / ((5 + length) / 6) ** alpha, where the length includes the end token."""

    def __init__(self, alpha: float = 0.6) -> None:
        super().__init__()
        self.alpha = alpha

    def score(self, predictions: Tensor, log_probabilities: Tensor, end_index: int) -> Tensor:
        is_end = predictions == end_index
        lengths = (~is_end).sum(2) + is_end.any(2)
        return log_probabilities / ((5 + lengths) / 6) ** self.alpha


class SearchSettings:
    """A model's `beam_search` block, and its checkpoint's generation_config.json."""

    def __init__(
        self,
        block: Optional[Mapping[str, Any]],
        module: EncoderDecoder,
        vocab: Vocabulary,
        generation: Mapping[str, Any],
        model_name: str = SearchOptions.model_name,
    ) -> None:
        keys = copy.deepcopy(dict(block or {}))
        self._generation = generation
        self._needs_notice = not keys.pop("generation_config", False)
        self.batch_size = keys.get("batch_size")
        try:
            options = _block_options(keys, module, {} if self._needs_notice else generation)
            allennlp_keys = {key: value for key, value in keys.items() if key not in OPTIONS}
            allennlp_keys.setdefault("final_sequence_scorer", {"type": _PER_TOKEN})
            allennlp_keys.update({name: getattr(options, name) for name in ALLENNLPS})
            self.allennlp_search = BeamSearch.from_params(
                Params(allennlp_keys, history="model.beam_search."),
                end_index=module.geometry.eos_token_id,
                vocab=vocab,
            )
            options = dataclasses.replace(options, model_name=model_name)
            self.options = with_parts_of(self.allennlp_search, options)
        except (TypeError, ValueError, InputError) as error:
            raise InputError(f"beam_search: {getattr(error, 'message', error)}") from error

    def under(self, given: Mapping[str, Any]) -> SearchOptions:
        """The block's options, under generation_config.json's if asked for, under `given`."""
        given, options = dict(given), self.options
        if given.pop("generation_config", False):
            self._needs_notice = False
            options = under_generation_config(options, self._generation)
        options = options.updated(**given)
        if self._needs_notice:
            self._needs_notice = False
            self._notice_unused(options)
        return options

    def _notice_unused(self, options: SearchOptions) -> None:
        unused = [
            f"{key}={value}"
            for key, value in _search_settings(self._generation).items()
            if getattr(options, TRANSFORMERS_NAMES.get(key, key), None) != value
            and not (key == "do_sample" and options.samples)
        ]
        if unused:
            logger.warning(
                f"The checkpoint's generation_config.json sets {', '.join(unused)}, which this "
                "search does not use. To use it, set the option generation_config "
                "(--generation-config)."
            )


def _block_options(
    keys: Dict[str, Any], module: EncoderDecoder, generation: Mapping[str, Any]
) -> SearchOptions:
    for key in keys if "type" not in keys else ():  # A search of your own has its own keys.
        refuse_unknown(key, _PARTS)
    given = {name: keys[name] for name in OPTIONS if keys.get(name) is not None}
    if "length_penalty" in given and keys.get("final_sequence_scorer"):
        raise InputError("length_penalty and final_sequence_scorer both rank outputs. Keep one.")
    if isinstance(given.get("target_prefixes"), list):
        if len(given["target_prefixes"]) != 1:
            raise InputError(
                "target_prefixes must be one text here, for all outputs. To give each output its "
                "own, put the key target_prefix on its input line."
            )
        (given["target_prefixes"],) = given["target_prefixes"]
    if isinstance(given.get("json_schema"), dict):
        given["json_schema"] = in_required_order(given["json_schema"])
    sampler = keys.get("sampler") or {}
    if (sampler if isinstance(sampler, str) else sampler.get("type")) in _STOCK_SAMPLERS.values():
        given.setdefault("beam_size", 1)
    limit = module.decoder.positions.limit
    options = SearchOptions(
        max_steps=min(SearchOptions.max_steps, limit or SearchOptions.max_steps)
    )
    options = under_generation_config(options, generation) if generation else options
    options = options.updated(**given)
    checked = dataclasses.replace(options, n_best=1) if sampler else options
    checked.check(module.geometry.vocab_size, limit)
    return options


def with_parts_of(search: BeamSearch, options: Optional[SearchOptions] = None) -> SearchOptions:
    """`options` with all that AllenNLP's object holds. Its stock parts become options."""
    keys: Dict[str, Any] = {name: getattr(search, name) or 0 for name in ALLENNLPS}
    if search.per_node_beam_size != search.beam_size:
        keys["per_node_beam_size"] = search.per_node_beam_size
    options = dataclasses.replace(options or SearchOptions(), **keys)
    if type(search) is not BeamSearch:
        return dataclasses.replace(options, own_search=search)
    scorer, constraints, sampler = search.final_sequence_scorer, search.constraints, search.sampler
    is_default = type(scorer) is stock.LengthNormalizedSequenceLogProbabilityScorer
    keys = {"scorer": None if is_default and scorer.length_penalty == 1 else scorer}
    if [type(part) for part in constraints] == [stock.RepeatedNGramBlockingConstraint]:
        keys["no_repeat_ngram_size"] = options.no_repeat_ngram_size or constraints[0].ngram_size
    else:
        keys["constraints"] = tuple(constraints)
    if type(sampler) in _STOCK_SAMPLERS:
        if options.beam_size > 1:
            warn_once(
                f"beam_search.sampler draws each output from the model's distribution, so "
                f"beam_size {options.beam_size} is not used. Set it to 1; n_best gives several."
            )
        own = {name: getattr(sampler, name.replace("top_", ""), None) for name in SAMPLING}
        keys.update({name: getattr(options, name) or own[name] for name in SAMPLING}, beam_size=1)
    elif type(sampler) is not stock.DeterministicSampler:
        keys["sampler"] = sampler
    return dataclasses.replace(options, **keys)


def _search_settings(generation: Mapping[str, Any]) -> Dict[str, Any]:
    """What a generation_config.json says about the search."""
    # 0 and false turn a key off, but a length_penalty of 0 ranks by the summed log-probability.
    return {
        key: value
        for key, value in generation.items()
        if key not in _BOOKKEEPING
        and (value not in (None, 0, []) or (key, value) == ("length_penalty", 0))
    }


def under_generation_config(base: SearchOptions, generation: Mapping[str, Any]) -> SearchOptions:
    """Our options for a generation_config.json. What has none is named in a warning."""
    left = _search_settings(generation)
    options: Dict[str, Any] = {"beam_size": 1}
    for key, name in (("max_length", "max_steps"), ("min_length", "min_steps")):
        if key in left:
            options[name] = left.pop(key) - 1  # These count the start token.
    options.update({name: left.pop(key) for key, name in TRANSFORMERS_NAMES.items() if key in left})
    sampling: Any = {"temperature": 1.0, "top_k": 50, "top_p": 1.0}  # transformers' defaults
    sampling.update({name: generation[name] or None for name in SAMPLING if name in generation})
    if left.pop("do_sample", False):
        options.update(sampling)
        if options["beam_size"] > 1:
            left["num_beams"], options["beam_size"] = options["beam_size"], 1
    unused = sorted(set(left) - set(SAMPLING))
    if unused:
        warn_once(f"generation_config.json sets {', '.join(unused)}, which this search leaves out.")
    ends = generation.get("eos_token_id")
    ends = [ends] if isinstance(ends, int) else ends or []
    return dataclasses.replace(base.updated(**options), end_ids=tuple(ends))
