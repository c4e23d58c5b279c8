"""Whatever runs a model keeps its tensors on the model's device, and gives the CPU's results."""

import json
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from allennlp.models.archival import load_archive
from allennlp.nn.checkpoint import CheckpointWrapper

from allennlp_t5heads import T5HeadsModule, T5HeadsPredictor
from allennlp_t5heads.checking.comparisons import BACKWARD, FORWARD, ROUNDING
from allennlp_t5heads.layers.batches import Tokens
from allennlp_t5heads.training.disagreement import TERMS, Disagreement
from allennlp_t5heads.training.objective import Objective
from support.runs import assert_same_weights, metrics_of

if not hasattr(torch, "accelerator"):
    pytest.skip("this torch cannot define a device in Python", allow_module_level=True)

from support.second_device import DEVICE, float32_products_in, second_device

FORMAT_1 = Path(__file__).parent / "fixtures" / "format_1"
ARCHIVE = str(FORMAT_1 / "model.tar.gz")
EXPECTED = json.loads((FORMAT_1 / "expected.json").read_text(encoding="utf-8"))
SOURCES, TARGETS = EXPECTED["sources"], EXPECTED["predictions"]


def assert_ran_on(device):
    assert device.operations["mm"] + device.operations["addmm"] > 0
    assert not device.host_products


def test_the_simulation_refuses_mixed_devices_and_counts_reads():
    with second_device() as device:
        there = torch.tensor([1.0, 2.0], device=DEVICE)
        assert (there * torch.tensor(2.0))[torch.tensor([1])].device == DEVICE
        for mixed in (
            lambda: there + torch.ones(2),
            lambda: torch.ones(2)[there.long() - 1],
            lambda: torch.zeros(()).add_(there[0]),
            lambda: there.multinomial(1, generator=torch.Generator()),
        ):
            with pytest.raises(RuntimeError, match="second device"):
                mixed()
        assert not device.reads
        assert (there.tolist(), there[0].item(), len(there[there > 1])) == ([1, 2], 1, 1)
        assert sum(device.reads.values()) == 3


def test_the_simulation_has_autocast_and_tf32_but_no_float64():
    with second_device() as device:
        rows = torch.full((2, 2), 1 + 2**-12, device=DEVICE)
        with torch.autocast(DEVICE.type, torch.bfloat16):
            product = F.linear(rows, rows)
            widened = product.softmax(1), product.exp(), torch.addcmul(rows, product, product)
        assert product.dtype == torch.bfloat16 and {x.dtype for x in widened} == {torch.float32}
        assert (rows @ rows)[0, 0].item() > 2
        with float32_products_in("tf32"):
            assert (rows @ rows)[0, 0].item() == 2
        with pytest.raises(TypeError, match="float64"):
            rows.sum(dtype=torch.float64)
    assert device.products == {"bfloat16": 1, "float32": 1, "tf32": 1}


def small(**keys):
    sizes = dict(hidden_size=8, attention_head_size=2, feedforward_size=8, max_positions=64)
    layers = dict(num_attention_heads=2, num_encoder_layers=1, num_decoder_layers=1)
    return {"load_weights": False, "module": {**sizes, **layers, "dropout": 0, **keys}}


MODELS = {
    "pretrained": {"module": {"dropout": 0}},
    "bfloat16 with dropout": {**small(dropout=0.1), "precision": "bfloat16"},
    "every loss": {
        **small(type="transformer", encoder_attention="shaw", decoder_attention="rposnet"),
        "label_smoothing": 0.1,
        "disagreement": {"terms": ["subspace", "position", "output"]},
        "scheduled_sampling": {"type": "linear", "k": 0, "c": 0, "top_k": 2},
        "checkpoint_wrapper": {"type": "torch"},
    },
    "fnet and gaussian": small(encoder_attention="fnet", decoder_attention="gaussian"),
    "aposnet and gated": small(encoder_attention="aposnet", decoder_attention="gated_linear"),
}


@pytest.mark.parametrize("name", MODELS)
def test_training_takes_the_steps_that_it_takes_on_the_cpu(
    name, tiny_config, run_allennlp, tmp_path
):
    config = tiny_config(tmp_path, **MODELS[name])

    def train(run, cuda_device):
        overrides = {
            "trainer.cuda_device": cuda_device,
            "trainer.optimizer": {"type": "t5heads_adamw", "lr": 0.01, "eps": 1e-3},
            "trainer.checkpointer": {"type": "t5heads"},
            "trainer.grad_norm": 1.0,
            "trainer.run_confidence_checks": False,
            "dataset_reader.max_instances": 4,
            "model.beam_search.max_steps": 3,
        }
        result = run_allennlp("train", config, "-s", tmp_path / run, "-o", json.dumps(overrides))
        assert result.returncode == 0, result.stderr[-3000:]
        return tmp_path / run

    with second_device() as device, float32_products_in("ieee"):
        there = train("there", 0)
    assert_ran_on(device)
    assert not device.products["tf32"]  # The program's own choice stands.
    assert bool(device.products["bfloat16"]) == name.startswith("bfloat16")
    here = train("here", -1)
    if name.startswith("bfloat16"):  # Each device draws its dropout masks in its own way.
        loss = metrics_of(here)["validation_loss"]
        assert metrics_of(there)["validation_loss"] == pytest.approx(loss, rel=0.05)
    else:
        assert_same_weights(there / "best.th", here / "best.th", tolerance=1e-4)


def test_by_default_steps_take_the_device_and_tf32_and_validation_is_exact(
    tiny_config, run_allennlp, tmp_path
):
    config = tiny_config(tmp_path, **small(), metrics=[])
    overrides = json.dumps({"trainer.cuda_device": None, "dataset_reader.max_instances": 2})
    modes = set()

    def note_mode(module, *_):
        if isinstance(module, Objective):
            modes.add((module.training, torch.backends.cuda.matmul.allow_tf32))

    with second_device() as device, torch.nn.modules.module.register_module_forward_hook(note_mode):
        result = run_allennlp("train", config, "-s", tmp_path / "run", "-o", overrides)
    assert result.returncode == 0, result.stderr[-3000:]
    assert modes == {(True, True), (False, False)} and device.products["tf32"]
    assert torch.backends.cuda.matmul.fp32_precision == "none"


def bfloat16_gradients(on_device, wrapper=None, **keys):
    """The loss, with every term, and all gradients as one vector."""
    torch.manual_seed(0)
    module = T5HeadsModule(vocab_size=20, **small(hidden_size=16, **keys)["module"])
    module.wrap_blocks(wrapper and CheckpointWrapper.by_name(wrapper)())
    module = module.cuda(0) if on_device else module
    sides = [[3, 4, 5, 6, 1], [7, 1]], [[8, 1], [9, 10, 11, 1]]
    terms = Disagreement(list(TERMS), ["cross"])
    losses = Objective("bfloat16", 0.1, terms)(
        module, *(Tokens.padded(s, module.device) for s in sides)
    )
    losses.total.backward()
    gradients = [weight.grad.cpu() for weight in module.parameters()]
    assert {losses.total.dtype, *(each.dtype for each in gradients)} == {torch.float32}
    return losses.total.item(), torch.cat([each.flatten() for each in gradients])


@pytest.mark.parametrize(
    "encoder, decoder",
    [("dot_product",) * 2, ("shaw", "rposnet"), ("fnet", "gaussian"), ("aposnet", "gated_linear")],
)
def test_bfloat16_gives_the_cpus_gradients_for_each_attention(encoder, decoder):
    keys = {"encoder_attention": encoder, "decoder_attention": decoder, "activation": "gelu"}
    with second_device() as device:
        loss, there = bfloat16_gradients(True, **keys)
    assert device.products["bfloat16"] and not device.products["float32"]
    expected, here = bfloat16_gradients(False, **keys)
    assert loss == pytest.approx(expected, rel=ROUNDING["bfloat16"] * FORWARD)
    assert (there - here).norm() / here.norm() < ROUNDING["bfloat16"] * BACKWARD


@pytest.mark.parametrize("wrapper", ["torch", "fairscale"])
def test_a_block_is_recomputed_in_bfloat16_with_its_masks(wrapper):
    with second_device() as device:
        _, plain = bfloat16_gradients(True, dropout=0.3)
        _, recomputed = bfloat16_gradients(True, wrapper, dropout=0.3)
    assert not device.products["float32"]
    assert (recomputed - plain).norm() / plain.norm() < ROUNDING["bfloat16"]


def test_fused_attention_leaves_out_cudnn_for_its_own_call_alone(monkeypatch):
    fused, is_enabled, seen = (
        F.scaled_dot_product_attention,
        torch.backends.cuda.cudnn_sdp_enabled,
        [],
    )

    def noting(*args, **keys):
        seen.append(is_enabled())
        return fused(*args, **keys)

    monkeypatch.setattr(F, "scaled_dot_product_attention", noting)
    with second_device():
        bfloat16_gradients(True)
    assert seen == [False] * 3 and is_enabled()


SEARCHES = {
    "greedy": {"beam_size": 1},
    "beam": {"beam_size": 3, "n_best": 3},
    "sample": {"top_p": 0.9, "seed": 0, "n_best": 2},
    "penalty": {"beam_size": 2, "repetition_penalty": 3.0},
    "rules": {"beam_size": 2, "banned": ["e"], "min_steps": 4, "target_prefixes": "Das"},
    "choices": {"choices": ["Das Haus", "Das Wasser", "Ein Hund"], "n_best": 2},
}


def test_each_search_finds_what_it_finds_on_the_cpu(tiny_checkpoint):
    def results(cuda_device):
        predictor = T5HeadsPredictor.load(tiny_checkpoint, cuda_device=cuda_device)
        found = [
            predictor.search(SOURCES[:3], max_steps=6, batch_size=2, **keys)
            for keys in SEARCHES.values()
        ]
        outputs = [[output for own in search for output in own] for search in found]
        return [str([out.tokens for out in own]) for own in outputs], [
            out.score for own in outputs for out in own
        ]

    with second_device() as device:
        tokens, scores = results(0)
    assert_ran_on(device)
    expected = results(-1)
    assert tokens == expected[0] and scores == pytest.approx(expected[1], abs=1e-3)
    assert len(set(tokens)) == len(SEARCHES)


def test_bfloat16_searches_and_scores_as_on_the_cpu():
    def results(cuda_device):
        predictor = T5HeadsPredictor.load(ARCHIVE, "bfloat16", cuda_device)
        return predictor.generate(SOURCES[:3]), predictor.score(SOURCES[:3], TARGETS[1:4])

    with second_device() as device:
        texts, scores = results(0)
    assert device.products["bfloat16"] and not device.products["float32"]
    assert texts == TARGETS[:3]
    assert scores == pytest.approx(results(-1)[1], rel=ROUNDING["bfloat16"] * FORWARD)


@pytest.mark.parametrize("beam_size", [1, 2])
def test_decoding_waits_for_the_host_once_a_step(beam_size):
    def reads(steps):
        search = {"beam_size": beam_size, "min_steps": steps - 1, "max_steps": steps}
        with second_device() as device:
            archive = load_archive(ARCHIVE, 0, {"model.beam_search": search})
            T5HeadsPredictor.from_archive(archive).generate(SOURCES[:2])
        return device.reads

    in_16_more_steps = reads(20) - reads(4)
    assert sum(in_16_more_steps.values()) == 16, in_16_more_steps


def test_a_model_that_has_searched_can_move():
    predictor = T5HeadsPredictor.load(ARCHIVE)
    assert predictor.generate(SOURCES) == TARGETS
    with second_device() as device:
        predictor.model.cuda(0)
        assert predictor.generate(SOURCES) == TARGETS
    assert_ran_on(device)


COMMANDS = [
    "evaluate {model} {pairs} -o {one_batch}",
    "predict {model} {pairs} --use-dataset-reader --batch-size 4",
    "t5heads attention {model} --source Good --output {output}.html",
    "t5heads compare {model} {model} {pairs} --samples 100",
    "t5heads exposure {model} {pairs} --json",
    "t5heads generate {model} {sources}",
    "t5heads heads {model} {pairs} --json",
    "t5heads score {model} {pairs}",
    "t5heads rank {model} {pairs}",
    "t5heads trim {model} {output}.tar.gz --data {pairs}",
]


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.split(" {")[0])
def test_a_command_prints_what_it_prints_on_the_cpu(command, run_allennlp, tmp_path):
    files = {name: tmp_path / f"{name}.tsv" for name in ("pairs", "sources")}
    files["pairs"].write_text("".join(f"{s}\t{t}\n" for s, t in zip(SOURCES, TARGETS)))
    files["sources"].write_text("\n".join(SOURCES))
    paths = {**files, "model": ARCHIVE, "output": tmp_path / "output"}
    paths["one_batch"] = json.dumps({"data_loader.batches_per_epoch": 1})

    def printed(cuda_device):
        """Its words and its numbers."""
        words = [word.format(**paths) for word in command.split()]
        result = run_allennlp(*words, "--cuda-device", cuda_device)
        assert result.returncode == 0, result.stderr[-3000:]
        for output in tmp_path.glob("output*"):
            output.unlink()
        parts = re.split(r"(-?\d+(?:\.\d+)?(?:e-?\d+)?)", result.stdout)
        return "".join(parts[::2]).split(), list(map(float, parts[1::2]))

    with second_device() as device:
        words, numbers = printed(0)
    assert_ran_on(device)
    assert words + numbers and printed(-1) == (words, pytest.approx(numbers, rel=1e-3, abs=1e-4))


@pytest.mark.parametrize("verb", ["prune --fraction 0.2", "resize --head-size 3"])
def test_surgery_measures_on_the_device(verb, run_allennlp, tmp_path):
    """The algebra on the weights stays on the CPU, which has float64."""
    pairs = tmp_path / "pairs.tsv"
    pairs.write_text("".join(f"{s}\t{t}\n" for s, t in zip(SOURCES, TARGETS)))

    def perplexity(name, cuda_device):
        files = [ARCHIVE, tmp_path / f"{name}.tar.gz", "--data", pairs, "--json"]
        result = run_allennlp("t5heads", *verb.split(), *files, "--cuda-device", cuda_device)
        return json.loads(result.stdout)["perplexity_after"]

    with second_device() as device:
        there = perplexity("there", 0)
    assert device.operations["mm"] > 0
    assert there == pytest.approx(perplexity("here", -1), rel=0.01)
