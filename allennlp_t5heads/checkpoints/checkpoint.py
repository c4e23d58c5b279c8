"""A whole model as one value. Readers make it, operations replace it, and writers store it."""

import dataclasses
from typing import Any, Dict, Mapping, Optional, Tuple, Type, TypeVar

from torch import Tensor

from allennlp_t5heads.checkpoints.adapter import Adapter
from allennlp_t5heads.checkpoints.stored_config import only_registered_parts
from allennlp_t5heads.geometry import Geometry
from allennlp_t5heads.layers.lazy import entries_of
from allennlp_t5heads.modules.encoder_decoder import EncoderDecoder
from allennlp_t5heads.task import Task
from allennlp_t5heads.tokenization.tokenizer import TextTokenizer

Module = TypeVar("Module", bound=EncoderDecoder)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Checkpoint:
    name: str  # what messages call it
    module_type: str  # the registered name of its module's class
    geometry: Geometry
    tokenizer: TextTokenizer
    # float32, under the module's names; a tied matrix comes once. Held, or else `LazyWeights`.
    weights: Mapping[str, Tensor]
    config: Mapping[str, Any]  # AllenNLP's; its readers state the task
    generation: Mapping[str, Any]  # the keys of generation_config.json
    task: Task = Task()
    # What else an archive holds: vocabulary and included files, and a Model subclass's weights.
    files: Mapping[str, bytes] = dataclasses.field(default_factory=dict)
    other_weights: Mapping[str, Tensor] = dataclasses.field(default_factory=dict)
    adapter: Optional[Adapter] = None  # a record of what has been merged into the weights
    inputs: Tuple[str, ...] = ()  # what it was read from, bases included; no writer replaces them

    def __str__(self) -> str:
        return self.name

    @property
    def prefix(self) -> str:
        """The text that its reader puts before each source."""
        return self.task.source_prefix

    @property
    def num_parameters(self) -> int:
        return sum(tensor.numel() for tensor in entries_of(self.weights).values())

    def in_memory(self) -> "Checkpoint":
        return dataclasses.replace(self, weights=dict(self.weights))

    def build(
        self,
        module_class: Type[Module] = EncoderDecoder,  # type: ignore[assignment]
        given: Any = None,
        precision: str = "float32",
        device: Any = None,
        **options: Any,
    ) -> Module:
        """A module that has adopted these weights. `options` go to its constructor.

        `given` is what the user wrote of the geometry, which may name any class.
        """
        with only_registered_parts(self.name, given):
            module: Any = module_class.from_geometry(self.geometry, initialize=False, **options)
        module.adopt_weights(self.weights, precision, device, self.name)
        module.generation_config = dict(self.generation)
        return module

    def replace(self, **changes: Any) -> "Checkpoint":
        if "weights" in changes:
            changes.setdefault("adapter", None)  # It does not describe the new weights.
        if "task" in changes:
            changes["config"] = changes["task"].stated_in(changes.get("config", self.config))
        return dataclasses.replace(self, **changes)

    def with_module(self, module: EncoderDecoder) -> "Checkpoint":
        """This checkpoint with the geometry and weights that `module` has now."""
        return self.replace(geometry=module.geometry, weights=weights_of(module))

    def with_prefix(self, prefix: Optional[str]) -> "Checkpoint":
        """None keeps its own."""
        return self.replace(task=self.task.updated({"source_prefix": prefix}))


def weights_of(module: EncoderDecoder) -> Dict[str, Tensor]:
    """A module's state on the CPU, with a tied matrix under its first name alone."""
    first_names: Dict[int, str] = {}
    state = module.state_dict(keep_vars=True)
    for name, tensor in state.items():
        first_names.setdefault(id(tensor), name)
    return {name: state[name].detach().cpu() for name in first_names.values()}
