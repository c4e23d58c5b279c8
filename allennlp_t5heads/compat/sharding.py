"""torch's sharded tensors, which are slow to import, and which the classic stack lacks."""

from types import SimpleNamespace
from typing import Any

import torch

from allennlp_t5heads.errors import InputError


def import_sharding() -> SimpleNamespace:
    if torch.__version__ < (2, 7):  # type: ignore[operator]
        raise InputError(
            f"t5heads_fsdp needs torch 2.7 or later, and this is {torch.__version__}. Train on the "
            "current stack (Python 3.11 or later), or remove distributed.ddp_accelerator; the "
            "trained archive works on both."
        )
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    return SimpleNamespace(
        fully_shard=fully_shard, DTensor=DTensor, Shard=Shard, init_device_mesh=init_device_mesh
    )


def local_part(value: Any) -> Any:
    """This process's rows of a sharded tensor. Anything else comes back as it is."""
    return value.to_local() if torch.is_tensor(value) and hasattr(value, "to_local") else value
