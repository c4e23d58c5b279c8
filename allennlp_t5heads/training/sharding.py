"""`t5heads_fsdp`: each process holds a share of each weight, its gradient and its moments."""

import warnings
from functools import partial
from pathlib import Path
from typing import Any, Dict, Iterator, Mapping, Tuple

import torch
import torch.distributed as dist
from allennlp.nn.parallel import DdpAccelerator, DdpWrappedModel
from torch import Tensor, nn

from allennlp_t5heads.checkpoints.stored_config import as_block
from allennlp_t5heads.checkpoints.torch_files import write_torch_file
from allennlp_t5heads.compat.sharding import import_sharding, local_part
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.layers.lazy import LazyTensor
from allennlp_t5heads.layers.linear import has_hooks
from allennlp_t5heads.modules.block import Sublayer
from allennlp_t5heads.modules.encoder_decoder import EncoderDecoder
from allennlp_t5heads.training.lockstep import Lockstep, SplitEmbeddings, SplitOutput, rows_of

NAME = "t5heads_fsdp"
# Those that update each number by itself.
_OPTIMIZERS = "t5heads_adamw adamw huggingface_adamw adam adamax adagrad adadelta rmsprop sgd"


@DdpAccelerator.register(NAME)
class ShardingAccelerator(DdpAccelerator):
    """torch's `fully_shard` gathers each block while it runs. The token tables stay split."""

    fills_weights = True  # The model leaves its weights unread.

    def wrap_model(self, model: Any) -> Tuple[Any, DdpWrappedModel]:
        t5: Any = getattr(model, "t5", None)
        if not isinstance(t5, EncoderDecoder):
            raise InputError(f"{NAME} shards only the t5heads and t5 models.")
        library, device = import_sharding(), self.cuda_device
        mesh = library.init_device_mesh(device.type, (self.world_size,))
        shard = partial(library.fully_shard, mesh=mesh, reshard_after_forward=True)
        # The first block returns its position bias, which nothing changes in place.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
        shares, lockstep = _starting_shares(t5), Lockstep(device)

        def fill(part: nn.Module) -> None:
            """`fully_shard` takes this process's rows, and drops the others unread."""
            for weight in [weight for weight in part.parameters() if weight.is_meta]:
                whole = torch.empty_like(weight, device=device)
                whole[_own_rows(weight)] = shares.pop(id(weight))(device=device)
                torch.utils.swap_tensors(weight, nn.Parameter(whole, weight.requires_grad))

        ends: Any = [t5.lm_head, t5.token_embeddings, t5.encoder.token_embeddings]
        tables = list(dict.fromkeys(ends))
        for layer in tables:
            if has_hooks(layer) or len(list(layer.parameters())) > 1:
                raise InputError(f"{NAME} cannot split token tables that have hooks or a bias.")
        for table in dict.fromkeys(layer.weight for layer in tables):  # A tied one comes once.
            share = _as_share_of(table, shares.pop(id(table))(device=device), mesh)
            split = nn.Parameter(share, table.requires_grad)
            for layer in tables:
                layer.weight = split if layer.weight is table else layer.weight
        # The output layer has the first turn, so that all processes end a step before the next.
        tables[0].forward = SplitOutput(t5.lm_head, lockstep, model.precision, t5.held_precision)
        for layer in tables[1:]:
            layer.forward = SplitEmbeddings(layer, lockstep)
        for block in (*t5.encoder.blocks, *t5.decoder.blocks):
            fill(block)
            lockstep.add_block(shard(block))
        fill(t5)
        model.register_forward_hook(lambda *_: lockstep.wait_for() and None)
        shard(model, ignored_params={layer.weight for layer in tables})
        if model._regularizer is not None:
            model._regularizer = partial(_whole_penalty, model._regularizer)
        return model, ShardedModel(model, self.local_rank, self.world_size)


def _own_rows(tensor: Any) -> slice:
    return rows_of(dist.get_rank(), len(tensor))


def _as_share_of(whole: Tensor, share: Tensor, mesh: Any) -> Tensor:
    library, sizes = import_sharding(), {"shape": whole.shape, "stride": whole.stride()}
    return library.DTensor.from_local(share, mesh, [library.Shard(0)], **sizes)


def _starting_shares(t5: Any) -> Dict[int, Any]:
    """By the id of each weight, a function that gives this process's rows on a `device`."""
    weights = {name.replace(".base_layer", ""): each for name, each in t5.named_parameters()}
    unread, t5.unread = t5.unread, {}
    if not unread:
        return {id(weights[name]): share.to for name, share in _random_shares(t5).items()}
    return {
        id(weights[name]): partial(stored.read, rows=_own_rows(stored))
        for name, stored in unread.items()
    }


def _random_shares(t5: EncoderDecoder) -> Dict[str, Tensor]:
    """Draws the numbers that one process would, and thins each sublayer as soon as it is made."""
    thinned = set()

    def thin(parent: Any, name: Any, part: nn.Module) -> None:
        for weight in part.parameters() if isinstance(part, (Sublayer, EncoderDecoder)) else ():
            if id(weight) not in thinned:
                weight.data = weight.data[_own_rows(weight)].clone()
                thinned.add(id(weight))

    torch.manual_seed(torch.initial_seed())  # Making the empty module drew a few.
    with nn.modules.module.register_module_module_registration_hook(thin):
        fresh = type(t5).from_geometry(t5.geometry)
    thin(None, None, fresh)
    return {name: weight.data for name, weight in fresh.named_parameters()}


def _whole_penalty(regularizer: Any, model: nn.Module) -> Any:
    penalty = regularizer(model)
    return penalty if local_part(penalty) is penalty else penalty.full_tensor()


class ShardedModel(DdpWrappedModel):
    """Its checkpoints are ordinary files, so to AllenNLP's trainer it is not sharded."""

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        return super().clip_grad_norm_(max_norm).full_tensor()

    @torch.no_grad()
    def load_state_dict(self, stored: Mapping[str, LazyTensor], strict: bool = True) -> None:
        for name, tensor in self.model.state_dict().items():
            if name not in stored or stored[name].shape != tensor.shape:
                raise ValueError(f"the checkpoint has no {name} of shape {list(tensor.shape)}")
            share = local_part(tensor)
            share.copy_(stored[name].read(rows=None if share is tensor else _own_rows(tensor)))


def mark_as_shares(optimizer: Any) -> None:
    """A checkpoint holds the moments' shares as plain tensors."""
    for weight, state in optimizer.state.items():
        for key, value in state.items():
            if torch.is_tensor(value) and value.dim() and local_part(value) is value:
                state[key] = _as_share_of(weight, value, weight.device_mesh)


def write_whole_weights(model: nn.Module, path: Path) -> None:
    """One tensor at a time, while the processes that write nothing call `lend_weights`."""
    state = model.state_dict(keep_vars=True)

    def gather(tensor: Tensor) -> Tensor:
        if local_part(tensor) is tensor:
            return tensor.detach().cpu()
        whole = torch.empty(tensor.shape, dtype=tensor.dtype)
        for rows, share in _broadcast_shares(tensor):
            whole[rows] = share
        return whole

    lazy = {id(t): LazyTensor(t.shape, t.dtype, partial(gather, t)) for t in state.values()}
    write_torch_file(path, {name: lazy[id(each)] for name, each in state.items()})


def lend_weights(model: nn.Module) -> None:
    for tensor in {id(each): each for each in model.state_dict(keep_vars=True).values()}.values():
        for _ in () if local_part(tensor) is tensor else _broadcast_shares(tensor):
            pass


def _broadcast_shares(tensor: Tensor) -> Iterator[Tuple[slice, Tensor]]:
    own = local_part(tensor).detach()
    room = own.new_empty(rows_of(0, len(tensor)).stop, *own.shape[1:])
    for rank in range(dist.get_world_size()):
        rows = rows_of(rank, len(tensor))
        share = own if rank == dist.get_rank() else room[: rows.stop - rows.start]
        dist.broadcast(share, rank)
        yield rows, share


def check_sharding(config: Mapping[str, Any]) -> None:
    """Refuses, before any process starts, what would hang or go wrong on shares of the weights."""
    kind = as_block(as_block(config.get("distributed")).get("ddp_accelerator")).get("type")
    if kind == "fairscale_fsdp":
        raise InputError(
            f"fairscale_fsdp would hang in validation. Set ddp_accelerator's type to {NAME}."
        )
    if kind != NAME:
        return
    import_sharding()
    for setting, remedy in _conflicts(*(as_block(config.get(key)) for key in ("model", "trainer"))):
        raise InputError(f"{setting} does not work with {NAME}. {remedy}.")


def _conflicts(model: Mapping[str, Any], trainer: Mapping[str, Any]) -> Iterator[Tuple[str, str]]:
    if model.get("type") == "from_archive":
        yield "from_archive", "Give the archive as model.model_name"
    if as_block(model.get("scheduled_sampling")).get("top_k", 1) is None:
        yield "A scheduled_sampling.top_k of null", "Give it a number"
    if trainer.get("type") not in (None, "gradient_descent"):
        yield f"The trainer {trainer['type']}", "Remove trainer.type"
    if as_block(trainer.get("checkpointer")).get("type") != "t5heads":
        yield "AllenNLP's checkpointer, or none,", 'Set trainer.checkpointer to {"type": "t5heads"}'
    optimizer = as_block(trainer.get("optimizer")).get("type") or "adam"
    if optimizer not in _OPTIMIZERS.split():
        yield f"The optimizer {optimizer}", f"Use one of {_OPTIMIZERS.replace(' ', ', ')}"
    if trainer.get("moving_average") is not None:
        yield "trainer.moving_average", "Average the checkpoints afterwards"
    if trainer.get("use_amp"):
        yield "trainer.use_amp", 'Set model.precision to "bfloat16" instead'
    # These would read the weights in the first process alone.
    for callback in map(as_block, trainer.get("callbacks") or []):
        kind = callback.get("type")
        defaults = {"should_log_parameter_statistics": True, "distribution_interval": None}
        for key, default in {**defaults, "watch_model": kind == "wandb"}.items():
            if kind in ("tensorboard", "wandb") and callback.get(key, default):
                yield f"{kind}'s {key}", f"Set it to {'false' if default else 'null'}"
