"""Light fields for text that is already token ids: no `Token` objects, no indexing step."""

import random
from array import array
from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple

import numpy
import torch
from allennlp.data import Instance
from allennlp.data.fields import Field, MetadataField

from allennlp_t5heads.data.lines import excerpt

TokenTensors = Dict[str, Dict[str, torch.Tensor]]


class TokenIdsField(Field[TokenTensors]):
    """Token ids that batch as a `TextField` with a transformer's indexer does."""

    __slots__ = ["pad_id", "token_ids"]

    def __init__(self, token_ids: Sequence[int], pad_id: int) -> None:
        self.token_ids = array("i", token_ids)  # a ninth of the memory of a list
        self.pad_id = pad_id

    def get_padding_lengths(self) -> Dict[str, int]:
        return {"tokens": len(self)}

    def as_tensor(self, padding_lengths: Dict[str, int]) -> TokenTensors:
        length = padding_lengths["tokens"]
        token_ids = numpy.full(length, self.pad_id, dtype=numpy.int64)
        token_ids[: len(self)] = self.token_ids[:length]
        mask = numpy.arange(length) < len(self)
        return {
            "tokens": {"token_ids": torch.from_numpy(token_ids), "mask": torch.from_numpy(mask)}
        }

    def batch_tensors(self, tensor_list: List[TokenTensors]) -> TokenTensors:
        rows = [tensors["tokens"] for tensors in tensor_list]
        return {"tokens": {key: torch.stack([row[key] for row in rows]) for key in rows[0]}}

    def empty_field(self) -> "TokenIdsField":
        return TokenIdsField([], self.pad_id)

    def human_readable_repr(self) -> List[int]:
        return self.token_ids.tolist()

    def __len__(self) -> int:
        return len(self.token_ids)

    def __str__(self) -> str:
        return f"{len(self)} tokens"


class UnsizedMetadataField(MetadataField):
    """Metadata that batch samplers, which sort by the longest field, never choose."""

    __slots__: List[str] = []

    def __len__(self) -> int:
        return 0


class TextInstance(Instance):
    """An instance that prints as its source, since `allennlp predict` shows each one."""

    __slots__ = ["redraw"]

    def __init__(self, fields: Dict[str, Field]) -> None:
        super().__init__(fields)
        # From a seed to another source and target of the same lengths.
        self.redraw: Optional[Callable[[int], Tuple[List[int], List[int]]]] = None

    @property
    def source(self) -> str:
        return self.fields["metadata"]["source"]  # type: ignore[index]

    def as_tensor_dict(self, padding_lengths: Any = None) -> Dict[str, Any]:
        # A loader keeps its instances, but makes their tensors anew in each epoch. The seed comes
        # from the generator that shuffles, which a recovered run replays.
        if self.redraw is not None:
            sides = self.redraw(random.getrandbits(64))
            for name, ids in zip(("source_tokens", "target_tokens"), sides):
                self.fields[name].token_ids = array("i", ids)  # type: ignore[attr-defined]
        return super().as_tensor_dict(padding_lengths)

    def __str__(self) -> str:
        return excerpt(self.source, 200)
