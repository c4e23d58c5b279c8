"""A batch as text: each source with the model's prediction and the references."""

from typing import Any, Dict, List, Sequence

import torch
from allennlp.data import TensorDict
from allennlp.nn.util import get_token_ids_from_text_field_tensors


@torch.no_grad()
def examples_in(model: Any, batch: TensorDict) -> List[Dict[str, Any]]:
    output = model(source_tokens=batch["source_tokens"], metadata=batch.get("metadata"))
    return [
        {"source": about["source"], "prediction": text, "references": about["references"]}
        for about, text in zip(_metadata(model, batch), output["predicted_text"])
    ]


def some_rows(batch: TensorDict, count: int) -> TensorDict:
    """Up to `count` rows, spread evenly over the batch."""
    size = len(get_token_ids_from_text_field_tensors(batch["source_tokens"]))
    return _select(batch, sorted({row * size // count for row in range(count)}))


def _select(value: Any, rows: Sequence[int]) -> Any:
    if isinstance(value, dict):
        return {key: _select(item, rows) for key, item in value.items()}
    return [value[row] for row in rows] if isinstance(value, list) else value[rows]


def _metadata(model: Any, batch: TensorDict) -> List[Dict[str, Any]]:
    metadata = batch.get("metadata") or [{}]
    if "source" in metadata[0]:
        return [about for about in metadata if not about.get("filler")]
    # AllenNLP's own readers keep only token ids.
    sources, targets = (
        model.texts(get_token_ids_from_text_field_tensors(batch[side]).tolist())
        for side in ("source_tokens", "target_tokens")
    )
    return [{"source": text, "references": [target]} for text, target in zip(sources, targets)]
