"""AllenNLP's `interleaving` reader. Over `t5heads` readers, it makes each of them a part.

The stock class would shard what our readers have already sharded, and cannot predict.
"""

from itertools import chain, islice
from typing import Any, Dict, Iterator, List, Optional, Sequence

from allennlp.data import DatasetReader, Instance
from allennlp.data.dataset_readers import InterleavingDatasetReader
from more_itertools import roundrobin

from allennlp_t5heads.data.fields import UnsizedMetadataField
from allennlp_t5heads.data.mixing import PartReader
from allennlp_t5heads.data.pairs import Pair
from allennlp_t5heads.data.reader import T5HeadsReader
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.task import KEYS


@DatasetReader.register("interleaving", constructor="over", exist_ok=True)
class InterleavedReaders(T5HeadsReader):
    def __init__(
        self, readers: Dict[str, Any], field_name: str, scheme: str, max_instances: Optional[int]
    ) -> None:
        parts = {name: dict(reader._given) for name, reader in readers.items()}
        for name, keys in parts.items():
            if keys.pop("parts", None):
                raise InputError(f"The interleaved reader {name!r} cannot have `parts` of its own.")
        self.__dict__.update(vars(next(iter(readers.values()))))
        layout = {key: value for key, value in self._given.items() if key not in KEYS}
        self._set({**layout, "parts": parts}, self._role)
        self._field_name, self._scheme, self.max_instances = field_name, scheme, max_instances

    @classmethod
    def over(
        cls,
        readers: Dict[str, DatasetReader],
        dataset_field_name: str = "dataset",
        scheme: str = "round_robin",
        max_instances: Optional[int] = None,
        manual_distributed_sharding: bool = False,
        manual_multiprocess_sharding: bool = False,
        serialization_dir: Optional[str] = None,
    ) -> DatasetReader:
        stock = InterleavingDatasetReader(
            readers,
            dataset_field_name,
            scheme,
            max_instances=max_instances,
            manual_distributed_sharding=manual_distributed_sharding,
            manual_multiprocess_sharding=manual_multiprocess_sharding,
            serialization_dir=serialization_dir,
        )
        if readers and all(isinstance(reader, T5HeadsReader) for reader in readers.values()):
            return cls(readers, dataset_field_name, scheme, max_instances)
        return stock

    def _combine(self, readers: Sequence[PartReader], sizes: List[int]) -> Iterator[Pair]:
        combine = roundrobin if self._scheme == "round_robin" else chain
        return islice(combine(*(read() for read in readers)), self.max_instances)

    def _read(self, file_path: Any) -> Iterator[Instance]:
        for instance in super()._read(file_path):
            part = instance["metadata"]["part"]  # type: ignore[index]
            instance.fields[self._field_name] = UnsizedMetadataField(part)
            yield instance
