"""Shrinks a checkpoint to the part of its vocabulary that some texts need."""

from dataclasses import dataclass
from typing import Iterable, List, Optional

import torch

from allennlp_t5heads.checkpoints import read_checkpoint, write_folder
from allennlp_t5heads.checkpoints.export import require_expressible
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.files import PathLike, new_folder, refuse_to_replace
from allennlp_t5heads.modules.encoder_decoder import EncoderDecoder
from allennlp_t5heads.tokenization.trimming import (
    needed_ids,
    restrict,
    trimmable_pipeline,
    used_ids,
)

_TOKEN_ID_KEYS = ("pad_token_id", "eos_token_id", "decoder_start_token_id")
_VOCABULARY_MATRICES = ("token_embeddings.weight", "lm_head.weight")


@dataclass(frozen=True)
class TrimReport:
    """What trimming saved."""

    vocab_size_before: int
    vocab_size_after: int
    tokens_in_texts: int
    parameters_before: int
    parameters_after: int
    source_prefix: str


def trim_checkpoint(
    model_name: str,
    folder: PathLike,
    texts: Iterable[str],
    prefix: Optional[str] = None,
    all_scripts: bool = True,
    force: bool = False,
) -> TrimReport:
    """Writes the smaller checkpoint. Without a `prefix`, an archive's own is provided for."""
    refuse_to_replace(model_name, folder)
    with new_folder(folder, force) as destination:
        source = read_checkpoint(model_name)
        tokenizer = source.tokenizer
        # Both can refuse, which they should do before any text or weight is read.
        trimmable_pipeline(tokenizer.spec)
        require_expressible(source.geometry)
        if prefix is None:
            reader = (source.config or {}).get("dataset_reader", {})
            prefix = reader.get("source_prefix") or ""

        used = used_ids(tokenizer, texts, prefix)
        if not used:
            raise InputError("The data files hold no text, so they say nothing of what to keep.")
        module = source.build()
        model_ids = {getattr(module.geometry, key) for key in _TOKEN_ID_KEYS}
        needed = needed_ids(tokenizer, used, all_scripts) | model_ids
        # Some tokenizers end in sentinels that the model has no rows for.
        kept = sorted(index for index in needed if index < module.geometry.vocab_size)
        trimmed = _with_rows(module, kept)
        write_folder(
            source.with_module(trimmed).replace(tokenizer=restrict(tokenizer, kept)), destination
        )
    return TrimReport(
        vocab_size_before=module.geometry.vocab_size,
        vocab_size_after=len(kept),
        tokens_in_texts=len(used),
        parameters_before=sum(weight.numel() for weight in module.parameters()),
        parameters_after=sum(weight.numel() for weight in trimmed.parameters()),
        source_prefix=prefix,
    )


def _with_rows(module: EncoderDecoder, kept: List[int]) -> EncoderDecoder:
    """A module whose token i is this one's token `kept[i]`. It shares the other weights."""
    geometry = module.geometry.replace(
        vocab_size=len(kept),
        **{key: kept.index(getattr(module.geometry, key)) for key in _TOKEN_ID_KEYS},
    )
    rows = torch.tensor(kept)
    tensors = {
        name: weight.detach()[rows] if name.endswith(_VOCABULARY_MATRICES) else weight.detach()
        for name, weight in module.named_parameters()  # a tied matrix comes once
    }
    trimmed = type(module).from_geometry(geometry, initialize=False)
    trimmed.adopt_weights(tensors)
    return trimmed
