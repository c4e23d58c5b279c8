"""A random T5 that transformers makes, saves and runs, in float32 on the CPU."""

import copy
import json
from functools import cached_property
from pathlib import Path
from typing import Any, Dict, List, Sequence

import torch
import transformers
from torch import Tensor

from allennlp_t5heads.checkpoints.weight_names import Tensors, our_name
from allennlp_t5heads.layers.batches import IdLists, Tokens

# Heads of T5's own size, and matrices just large enough for the kernels that real models get.
SIZES = {"d_model": 256, "num_heads": 3, "d_kv": 64, "d_ff": 512, "num_layers": 2}
# A token is a byte, so the first source is longer than T5's 128 relative positions.
PAIRS = [
    ("The ferry leaves at six, and the last bus to the harbour at half past five. " * 2, "Um 6."),
    ("Rain.", "Es regnet seit dem Morgen."),
    ("Where did you put the key?", "Wo ist er?"),
    ("Two teas, please.", "Zwei Tee, bitte."),
]
START, END = 0, 1
# With so large an epsilon a step follows the gradient's size. Its sign alone is noise near zero.
ADAMW = {"lr": 0.1, "eps": 1e-3, "weight_decay": 0.0}
GRAD_NORM = 1.0

_FIRST_BYTE = 3
_CPU = torch.device("cpu")


def ids_of(text: str) -> List[int]:
    return [_FIRST_BYTE + byte for byte in text.encode()] + [END]


SOURCES, TARGETS = ([ids_of(text) for text in side] for side in zip(*PAIRS))


@torch.no_grad()
def random_t5(model_class: Any, settings: Dict[str, Any], eos_id: int, seed: int) -> Any:
    """Freshly initialised models repeat one token; these depend on their input, and can stop."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = model_class(model_class.config_class(**settings, tokenizer_class=None)).eval()
        if not settings["tie_word_embeddings"]:  # transformers 5 ties every new model
            model.lm_head.weight = torch.nn.Parameter(torch.empty_like(model.shared.weight))
        for name, weight in model.named_parameters():
            if "layer_norm" in name:
                weight.uniform_(0.6, 1.4)
            elif "relative_attention_bias" in name or name == "shared.weight":
                weight.normal_()
            else:
                # T5 does not scale its energies, so these keep them as large for any head size.
                is_energy = name.endswith((".q.weight", ".k.weight"))
                gain = 0.7 * min(1, 16 / settings["d_kv"]) ** 0.25 if is_energy else 1.5
                weight.normal_(std=gain * weight.shape[1] ** -0.5)
        # Random signs stop a tied model from favouring the token that it was just given.
        final_norm = model.decoder.final_layer_norm.weight
        final_norm *= torch.randint(2, final_norm.shape) * 2 - 1
        source, target = torch.randint(3, 200, (2, 32, 12)) % model.config.vocab_size

    # Point the end token along the usual decoder state, so that it wins about one step in ten,
    # but not along the first step's, so that few outputs are empty.
    target[:, 0] = model.config.decoder_start_token_id
    states: List[Tensor] = []
    hook = model.lm_head.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0]))
    best = model(input_ids=source, decoder_input_ids=target).logits.max(-1).values
    hook.remove()
    usual, first = states[0].mean((0, 1)), states[0][:, 0].mean(0)
    direction = usual - first * (usual @ first) / (first @ first)
    model.lm_head.weight[eos_id] = direction / (states[0] @ direction / best).quantile(0.9)
    return model


class Reference:
    """A model like Flan-T5, saved in `folder` with ByT5's tokenizer, which needs no file."""

    def __init__(self, folder: Path) -> None:
        family = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
        tokens = {"vocab_size": _FIRST_BYTE + 256, "decoder_start_token_id": START}
        settings = {**SIZES, **family, **tokens, "dropout_rate": 0.0}
        self.folder = folder
        self.model = random_t5(transformers.T5ForConditionalGeneration, settings, END, seed=0)
        self.model.save_pretrained(str(folder))
        tokenizer = {"tokenizer_class": "ByT5Tokenizer", "extra_ids": 0}
        (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer))

    def _run(self, sources: IdLists, targets: IdLists) -> Any:
        source, target = Tokens.padded(sources, _CPU), Tokens.padded(targets, _CPU)
        labels = target.ids.masked_fill(~target.mask, -100)
        return self.model(input_ids=source.ids, attention_mask=source.mask.long(), labels=labels)

    @torch.no_grad()
    def logits(self, source: Sequence[int], targets: IdLists) -> List[Tensor]:
        """For each target, the logits [tokens, vocabulary] from which its tokens are drawn."""
        padded = self._run([source] * len(targets), targets).logits
        return [rows[: len(target)] for rows, target in zip(padded, targets)]

    def best_beam(self, source: Sequence[int], width: int, steps: int) -> List[int]:
        lengths = {"min_length": steps + 1, "max_length": steps + 1}
        found = self.model.generate(input_ids=torch.tensor([source]), num_beams=width, **lengths)
        return found[0, 1:].tolist()

    @cached_property
    def weights(self) -> Tensors:
        return {our_name(name): weight.detach() for name, weight in self.model.named_parameters()}

    @cached_property
    def gradients(self) -> Tensors:
        """Of the mean loss on `PAIRS`, under our names, and that loss as "loss"."""
        loss = self._run(SOURCES, TARGETS).loss
        gradients = torch.autograd.grad(loss, list(self.model.parameters()))
        return {"loss": loss.detach(), **dict(zip(self.weights, gradients))}

    @cached_property
    def updates(self) -> Tensors:
        """What one clipped step of torch's plain AdamW adds to each weight."""
        moved = copy.deepcopy(self.weights)
        for name, weight in moved.items():
            weight.grad = self.gradients[name].clone()
        torch.nn.utils.clip_grad_norm_(list(moved.values()), GRAD_NORM)
        torch.optim.AdamW(moved.values(), **ADAMW).step()  # type: ignore[arg-type]
        return {name: moved[name] - weight for name, weight in self.weights.items()}
