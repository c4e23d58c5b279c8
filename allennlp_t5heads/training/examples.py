"""A batch as text: each source with the model's prediction and the references."""

from typing import Any, Dict, List, Optional, Sequence

import torch
from allennlp.data import TensorDict
from allennlp.nn.util import get_token_ids_from_text_field_tensors


@torch.no_grad()
def examples_in(
    model: Any, batch: TensorDict, output: Optional[Dict[str, Any]] = None
) -> List[Dict[str, Any]]:
    """Searches unless `output`, the model's output for this batch, holds predictions."""
    if output is None or "predictions" not in output:
        output = model(source_tokens=batch["source_tokens"], metadata=batch.get("metadata"))
    predictions = model.make_output_human_readable(dict(output))["predicted_text"]
    return [
        {
            **about.get("carried", {}),
            "source": about["source"],
            "prediction": prediction,
            "references": about["references"],
        }
        for about, prediction in zip(_metadata(model, batch), predictions)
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
