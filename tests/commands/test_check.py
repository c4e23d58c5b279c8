"""`check` passes a sound installation, and each planted fault fails the comparison meant for it."""

import json
import tempfile
from unittest import mock

import pytest
import torch

from allennlp_t5heads.attention.cache import Cache
from allennlp_t5heads.checking import comparisons, reference, report
from allennlp_t5heads.checking.comparisons import COMPARISONS, Comparison, Trial
from allennlp_t5heads.decoding import jobs, rules, sampling
from allennlp_t5heads.engine.library import VARIABLE
from allennlp_t5heads.engine.native import Engine
from allennlp_t5heads.layers import dropout, norms
from allennlp_t5heads.modules.block import ACTIVATIONS
from allennlp_t5heads.training import optimizer

needs_second_device = pytest.mark.skipif(
    not hasattr(torch, "accelerator"), reason="this torch cannot define a device in Python"
)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    sizes = {"d_model": 32, "num_heads": 3, "d_kv": 8, "d_ff": 48, "num_layers": 1}
    with mock.patch.object(reference, "SIZES", sizes):
        return reference.Reference(tmp_path_factory.mktemp("check") / "model")


def test_every_comparison_passes_at_its_real_size(run_allennlp):
    result = run_allennlp("t5heads", "check", "--json", env={"HF_HUB_OFFLINE": 1})
    found = json.loads(result.stdout)
    rows = {(row["precision"], row["check"]): row for row in found["checks"]}
    assert [row for row in rows.values() if row["status"] == "failed"] == []
    assert (result.returncode, found["passed"], result.stderr) == (0, True, "")
    is_classic = torch.__version__ < "2"
    assert found["environment"]["stack"].startswith("classic" if is_classic else "current")
    skipped = {check for (_, check), row in rows.items() if row["status"] == "skipped"}
    assert skipped == ({"LoRA gradients", "regex"} if is_classic else set())
    assert len(rows) == 12 + 12 + 8
    for check in ("logits", "greedy"):  # The narrow precisions did run.
        exact, *narrow = (rows[each, check]["error"] for each in ("float32", "bfloat16", "int8"))
        assert min(narrow) > 100 * exact


@needs_second_device
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_every_comparison_passes_on_the_second_device(small, precision):
    from support.second_device import second_device

    with second_device() as device:
        trial = Trial(small, precision, 0)
        found = [report.outcome(name, trial) for name in COMPARISONS]
        assert report.outcome("greedy", Trial(small, "int8", 0)).status == "skipped"
    assert [each for each in found if each.status != "ok"] == []
    kinds = {"float32", "tf32"} if precision == "float32" else {"bfloat16"}
    assert set(+device.products) == kinds


@needs_second_device
def test_tf32_is_too_coarse_to_pass_for_float32(small):
    from support.second_device import float32_products_in, second_device

    with second_device(), float32_products_in("tf32"):
        found = report.outcome("scoring", Trial(small, "float32", 0))
    assert found.error > found.limit and found.status == "failed"


def changed(owner, name, change):
    """A patch under which `change` alters the function's results."""
    sound = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args, **keys: change(sound(*args, **keys)))


def offers_changed(**changes):
    def change(offer):
        return offer._replace(**{key: how(getattr(offer, key)) for key, how in changes.items()})

    return changed(Engine, "step", lambda offers: list(map(change, offers)))


def with_new_masks():
    generator, sound = torch.Generator().manual_seed(0), dropout._Masked.apply

    def masked(values, kept, scale):
        return sound(values, torch.rand(kept.shape, generator=generator) > 0.1, scale)

    return mock.patch.object(dropout._Masked, "apply", masked)


def norm_gradients_changed(factors):
    def change(gradients):
        return *(each * factor for each, factor in zip(gradients, factors)), None

    return changed(norms._RmsNorm, "backward", change)


def nothing(*args, **keys):
    return None


GELU = torch.nn.functional.gelu
FAULTS = {
    "the other GELU": ("logits", "float32", lambda: mock.patch.dict(ACTIVATIONS, gelu_new=GELU)),
    "no activation": ("logits", "int8", lambda: mock.patch.dict(ACTIVATIONS, gelu_new=torch.clone)),
    "a gain's gradient": ("gradients", "float32", lambda: norm_gradients_changed([1, 1.001])),
    "a coarse gradient": ("gradients", "bfloat16", lambda: norm_gradients_changed([1, 1.2])),
    "a NaN": ("gradients", "float32", lambda: norm_gradients_changed([1, torch.nan])),
    "other masks": ("recomputed gradients", "bfloat16", with_new_masks),
    "a base's gradient": ("LoRA gradients", "float32", lambda: norm_gradients_changed([1.01, 1])),
    "no step": (
        "training step",
        "bfloat16",
        lambda: mock.patch.object(optimizer.FastAdamW, "step", nothing),
    ),
    "shifted scores": (
        "scoring",
        "float32",
        lambda: offers_changed(log_probs=lambda x: [each - 1e-3 for each in x]),
    ),
    "a stale cache": ("greedy", "bfloat16", lambda: mock.patch.object(Cache, "move", nothing)),
    "wrong tokens": (
        "greedy",
        "int8",
        lambda: offers_changed(tokens=lambda x: [258 - each for each in x]),
    ),
    "the worst beam first": (
        "beams",
        "float32",
        lambda: changed(jobs.Job, "ranked", lambda x: x[::-1]),
    ),
    "any token is drawn": (
        "sampling",
        "float32",
        lambda: mock.patch.object(
            sampling, "draw", lambda scores, _, random: int(random.integers(len(scores)))
        ),
    ),
    "no draw": (
        "sampling",
        "float32",
        lambda: mock.patch.object(sampling, "draw", lambda scores, *_: int(scores.argmax())),
    ),
    "no mask": (
        "bans and penalty",
        "float32",
        lambda: mock.patch.object(rules.Rules, "allowed", nothing),
    ),
    "the second choice first": (
        "choices",
        "float32",
        lambda: changed(Trial, "search", lambda found: [x[::-1] for x in found]),
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found(small, fault, monkeypatch):
    check, precision, plant = FAULTS[fault]
    if fault == "a stale cache":
        monkeypatch.setenv(VARIABLE, "torch")
    with plant():
        found = report.outcome(check, Trial(small, precision, -1))
    assert found.status == "failed"
    assert "Error at" not in found.detail  # by its result, and not by a crash


@pytest.mark.parametrize("as_json", [False, True])
def test_a_failure_hides_no_other_and_names_no_path(small, as_json, run_allennlp, monkeypatch):
    def crash(trial):
        print(tempfile.gettempdir())
        raise OSError(r"no '/home/ann lee/x.so', /srv/ann or C:\Users\Ann Lee\y.dll: in/out")

    few = {"crash": Comparison(crash), "NaN": Comparison(lambda _: float("nan"))}
    monkeypatch.setattr(report, "COMPARISONS", {**few, "scoring": Comparison(comparisons.scoring)})
    monkeypatch.setattr(report, "Reference", lambda _: small)
    result = run_allennlp("t5heads", "check", *["--json"] * as_json)
    text = result.stdout + result.stderr
    assert result.returncode == 1 and "OSError at checking/report.py" in text
    assert "ann" not in text.lower() and tempfile.gettempdir() not in text and "in/out" in text
    if as_json:
        found = json.loads(result.stdout, parse_constant=pytest.fail)
        assert [row["status"] for row in found["checks"]] == ["failed", "failed", "ok"] * 3
        assert not found["passed"]
    else:
        assert "3 ok, 6 failed, 0 skipped" in text and "torch" in text


def test_an_absent_gpu_is_a_failure_under_the_description(run_allennlp):
    result = run_allennlp("t5heads", "check", "--cuda-device", 99)
    assert result.returncode == 1
    assert "cuda:99" in result.stdout and "0 ok, 1 failed" in result.stdout
