"""Each comparison runs the product as a user would, and returns its relative error.

docs/install.md gives the reasons for the limits.
"""

import math
import re
import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any, Callable, Dict, List, NamedTuple, Sequence

import torch
import transformers as their
from allennlp.common import Params
from allennlp.common.util import int_to_device
from allennlp.data import Vocabulary
from allennlp.data.data_loaders import SimpleDataLoader
from allennlp.models import Model
from allennlp.training import Trainer
from torch import Tensor

from allennlp_t5heads.checking.reference import (
    ADAMW,
    END,
    GRAD_NORM,
    PAIRS,
    SOURCES,
    START,
    TARGETS,
    Reference,
    ids_of,
)
from allennlp_t5heads.checkpoints.weight_names import MODULE_PREFIX, Tensors
from allennlp_t5heads.compat.devices import IS_CLASSIC
from allennlp_t5heads.compat.serialization import load_tensors
from allennlp_t5heads.data.reader import T5HeadsReader
from allennlp_t5heads.decoding.jobs import Output, Request
from allennlp_t5heads.engine.library import chosen_library
from allennlp_t5heads.layers.batches import Tokens
from allennlp_t5heads.layers.precision import multiplying_in
from allennlp_t5heads.predictor import T5HeadsPredictor

# The largest relative error of one rounding. float32 also rounds each of a sum's 2**10 terms or
# fewer, which adds a factor of 2**5. int8's steps are about 1/32 of a typical number.
ROUNDING = {"float32": 2.0**-19, "tf32": 2.0**-11, "bfloat16": 2.0**-8, "int8": 2.0**-6}
# Independent errors add as squares, and a forward pass makes under 2**8 roundings in a row.
FORWARD, BACKWARD = 16, 32

_STEPS, _WIDTH = 10, 3
_CHOICES = ["Das Haus", "Das Boot", "Der Hund", "Ein Baum"]
_PATTERN = "[a-f]{3}-[0-9]{2}"
_LORA = {"rank": 4, "alpha": 4}

Found = List[List[Output]]  # for each source


class Mismatch(Exception):
    """A result that no rounding explains."""


class Trial:
    """The reference's checkpoint, run by us in one precision on one device."""

    def __init__(self, reference: Reference, precision: str, cuda_device: int) -> None:
        self.reference, self.precision, self.cuda_device = reference, precision, cuda_device
        self.device = int_to_device(cuda_device)

    @cached_property
    def model(self) -> Any:
        """As it is loaded to predict."""
        return T5HeadsPredictor.load(self.reference.folder, self.precision, self.cuda_device).model

    def new_model(self, **keys: Any) -> Any:
        """As a run builds it, with these keys in its `model` block."""
        block = {"type": "t5heads", "model_name": str(self.reference.folder), "metrics": [], **keys}
        return Model.from_params(
            Params({**block, "precision": self.precision}),
            vocab=Vocabulary.empty(),
            serialization_dir=tempfile.mkdtemp(dir=self.reference.folder.parent),
        )

    def loader(self) -> SimpleDataLoader:
        reader = T5HeadsReader(str(self.reference.folder))
        instances = [reader.text_to_instance(*pair) for pair in PAIRS]
        loader = SimpleDataLoader(instances, len(instances), vocab=Vocabulary.empty())
        loader.set_target_device(self.device)
        return loader

    def gradients(self, model: Any) -> Tensors:
        model = model.cuda(self.cuda_device) if self.cuda_device >= 0 else model
        (batch,) = self.loader()
        torch.manual_seed(0)
        loss = model.train()(**batch)["loss"]
        loss.backward()
        weights = model.t5.named_parameters()
        return {"loss": loss, **{name: each.grad for name, each in weights if each.requires_grad}}

    def search(self, **given: Any) -> Found:
        """Fewer at a time than there are sources, so that some take over another's slot."""
        options = self.model.search_options(max_steps=_STEPS, batch_size=3, **given)
        found = self.model.search([Request(source, options) for source in SOURCES])
        for outputs in found:
            if len({tuple(output.tokens) for output in outputs}) != options.n_best:
                raise Mismatch(f"A source did not get {options.n_best} different outputs.")
            if any(each.tokens[-1] != END and len(each.tokens) != _STEPS for each in outputs):
                raise Mismatch("An output stops before its end.")
        return found

    def judge(
        self, found: Found, filters: Callable[[float], Sequence[Any]] = lambda _: ()
    ) -> float:
        """The error of the tokens' log-probabilities, beside the spread of the logits.

        Rounding may turn a near tie, and all that follows differs. So transformers reads our own
        tokens, and each must pass its `filters` when given the benefit of that much rounding.
        """
        errors: List[Tensor] = []
        for source, outputs in zip(SOURCES, found):
            id_lists = [output.tokens for output in outputs]
            for output, logits in zip(outputs, self.reference.logits(source, id_lists)):
                tokens, spread = output.tokens, float(logits.std())
                theirs = logits.log_softmax(1)[range(len(tokens)), tokens]
                errors.append((torch.tensor(output.token_log_probs) - theirs) / spread)
                slack = 2 * FORWARD * ROUNDING[self.precision] * spread
                for step, token in enumerate(tokens):
                    scores = logits[step : step + 1].clone()
                    scores[0, token] += slack
                    for rule in filters(slack):
                        scores = rule(torch.tensor([[START, *tokens[:step]]]), scores)
                    if not scores[0, token].isfinite():
                        raise Mismatch(f"transformers rules out token {step + 1} of an output.")
        return float(torch.cat(errors).square().mean().sqrt())


def _error(ours: Tensor, theirs: Tensor) -> float:
    ours, theirs = (tensor.detach().cpu().double() for tensor in (ours, theirs))
    return float((ours - theirs).norm() / theirs.norm())


def _worst(ours: Tensors, theirs: Tensors) -> float:
    """Tensor by tensor, so that a small one cannot hide among the large."""
    return float(torch.tensor([_error(ours[name], theirs[name]) for name in theirs]).max())


def logits(trial: Trial) -> float:
    module = trial.model.t5
    source, target = (Tokens.padded(side, trial.device) for side in (SOURCES, TARGETS))
    with torch.no_grad(), multiplying_in(trial.precision, trial.device, module.held_precision):
        states = module.decode(module.shift_right(target.ids), target.mask, module.encode(*source))
        ours = module.logits(states.hidden)
    theirs = [trial.reference.logits(source, [ids])[0] for source, ids in zip(SOURCES, TARGETS)]
    return _error(ours, torch.cat(theirs))


def gradients(trial: Trial) -> float:
    return _worst(trial.gradients(trial.new_model()), trial.reference.gradients)


def recomputed_gradients(trial: Trial) -> float:
    """Beside our own, as transformers would draw other dropout masks."""
    plain, recomputed = (
        trial.gradients(trial.new_model(module={"dropout": 0.1}, checkpoint_wrapper=wrapper))
        for wrapper in (None, {"type": "torch"})
    )
    return _worst(recomputed, plain)


def lora_gradients(trial: Trial) -> float:
    """B starts at zero in W + B A, so its gradient is that of W times A's transpose."""
    model, whole = trial.new_model(lora=dict(_LORA)), trial.reference.gradients
    theirs = {"loss": whole["loss"]}
    for name, weight in model.t5.named_parameters():
        layer, is_first_factor, _ = name.partition(".lora_A.")
        if is_first_factor:
            product = whole[f"{layer}.weight"] @ weight.detach().cpu().float().t()
            theirs[name.replace(".lora_A.", ".lora_B.")] = product
    if len(theirs) == 1:
        raise Mismatch("The model has no adapter.")
    return _worst(trial.gradients(model), theirs)


def training_step(trial: Trial) -> float:
    """By the trainer, and from the checkpoint that it saves."""
    model, reference = trial.new_model(), trial.reference
    keys = {
        "num_epochs": 1,
        "cuda_device": trial.cuda_device,
        "optimizer": {"type": "t5heads_adamw", **ADAMW},
        "grad_norm": GRAD_NORM,
        "checkpointer": {"type": "t5heads"},
        "run_confidence_checks": False,
    }
    parts = {"serialization_dir": model.serialization_dir, "data_loader": trial.loader()}
    Trainer.from_params(Params(keys), model=model, **parts).train()
    after = load_tensors(Path(model.serialization_dir, "model_state_e1_b0.th"))
    updates = {
        name: after[MODULE_PREFIX + name] - weight for name, weight in reference.weights.items()
    }
    return _worst(updates, reference.updates)


def scoring(trial: Trial) -> float:
    requests = [Request(source, target=target) for source, target in zip(SOURCES, TARGETS)]
    found = trial.model.search(requests)
    if [output.tokens for (output,) in found] != TARGETS:
        raise Mismatch("Other tokens were scored than those given.")
    return trial.judge(found)


def greedy(trial: Trial) -> float:
    return trial.judge(trial.search(beam_size=1), lambda _: [their.TopKLogitsWarper(1)])


def beams(trial: Trial) -> float:
    """Of one length, because transformers keeps ended beams in another way than AllenNLP."""
    found = trial.search(beam_size=_WIDTH, n_best=_WIDTH, min_steps=_STEPS)
    if trial.precision == "float32":
        theirs = [trial.reference.best_beam(source, _WIDTH, _STEPS) for source in SOURCES]
        if [best.tokens for best, *_ in found] != theirs:
            raise Mismatch("transformers finds another best beam.")
    filters = [their.MinLengthLogitsProcessor(_STEPS + 1, END), their.TopKLogitsWarper(_WIDTH)]
    return trial.judge(found, lambda _: filters)


def sampling(trial: Trial) -> float:
    """A runner offers the few likeliest tokens for top_k, and whole rows for top_p."""
    options = {"n_best": 2, "min_steps": _STEPS, "seed": 0}
    no_end = their.MinLengthLogitsProcessor(_STEPS + 1, END)
    by_count = trial.judge(
        trial.search(top_k=5, **options), lambda _: [no_end, their.TopKLogitsWarper(5)]
    )
    by_mass = trial.judge(
        trial.search(top_p=0.5, **options),
        lambda slack: [no_end, their.TopPLogitsWarper(min(0.5 * math.exp(slack), 1.0))],
    )
    return float(torch.tensor([by_count, by_mass]).max())


def rules(trial: Trial) -> float:
    """Every other printable character is banned, so that the mask decides many steps."""
    banned = list(map(chr, range(33, 127, 2)))
    found = trial.search(beam_size=1, banned=banned, repetition_penalty=1.5)
    filters = [
        their.NoBadWordsLogitsProcessor([ids_of(text)[:-1] for text in banned], END),
        their.RepetitionPenaltyLogitsProcessor(1.5),
        their.TopKLogitsWarper(1),
    ]
    return trial.judge(found, lambda _: filters)


def choices(trial: Trial) -> float:
    """The best scores are compared rank by rank, which a near tie does not disturb."""
    found, id_lists = trial.search(choices=_CHOICES, n_best=2), list(map(ids_of, _CHOICES))
    errors = [trial.judge(found)]
    for source, outputs in zip(SOURCES, found):
        logits = torch.stack(trial.reference.logits(source, id_lists))  # [choices, tokens, vocab]
        totals = logits.log_softmax(2).gather(2, torch.tensor(id_lists).unsqueeze(2)).sum((1, 2))
        gaps = torch.tensor([output.score for output in outputs]) - totals.topk(2).values
        errors.append(float(gaps.abs().max() / logits.std() / logits.size(1) ** 0.5))
    return float(torch.tensor(errors).max())


def regex(trial: Trial) -> float:
    found = trial.search(beam_size=1, regex=_PATTERN)
    if not all(re.fullmatch(_PATTERN, output.text) for (output,) in found):
        raise Mismatch("An output does not match the expression.")
    return trial.judge(found)


class Comparison(NamedTuple):
    run: Callable[[Trial], float]
    trains: bool = False
    needs_current_stack: bool = False

    def limit(self, trial: Trial) -> float:
        on_gpu = trial.device.type != "cpu"
        has_tf32 = self.run is training_step and on_gpu and trial.precision == "float32"
        rounding = ROUNDING["tf32" if has_tf32 else trial.precision]
        return rounding * (BACKWARD if self.trains else FORWARD)

    def reason_to_skip(self, trial: Trial) -> str:
        if self.needs_current_stack and IS_CLASSIC:
            return "the classic stack lacks it"
        if trial.precision == "int8" and (trial.device.type != "cpu" or chosen_library() is None):
            return "only the engine has int8"
        if self.trains and trial.precision == "bfloat16" and trial.device.type == "cuda":
            return "" if torch.cuda.is_bf16_supported() else "torch has no bfloat16 on this GPU"
        return ""


# The searches follow the training step, so they also show a setting that it has left behind.
COMPARISONS: Dict[str, Comparison] = {
    "logits": Comparison(logits),
    "gradients": Comparison(gradients, trains=True),
    "recomputed gradients": Comparison(recomputed_gradients, trains=True),
    "LoRA gradients": Comparison(lora_gradients, trains=True, needs_current_stack=True),
    "training step": Comparison(training_step, trains=True),
    "scoring": Comparison(scoring),
    "greedy": Comparison(greedy),
    "beams": Comparison(beams),
    "sampling": Comparison(sampling),
    "bans and penalty": Comparison(rules),
    "choices": Comparison(choices),
    "regex": Comparison(regex, needs_current_stack=True),
}
