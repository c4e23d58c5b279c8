"""Gradient accumulation and gradient checkpointing, through `allennlp train`."""

from unittest import mock

import torch.utils.checkpoint

from support.runs import assert_same_weights, trained
from support.texts import PAIRS

# Plain SGD, because Adam and clipping would hide a wrongly scaled gradient.
SGD = {
    "model.metrics": [],
    "trainer.num_epochs": 1,
    "trainer.optimizer": {"type": "sgd", "lr": 0.1},
    "trainer.grad_norm": False,
}


def test_accumulated_batches_of_equal_token_counts_make_one_large_batch(tmp_path, tiny_checkpoint):
    data = tmp_path / "pairs.tsv"
    rows = (f"{source}\t{PAIRS[row % 4][1]}\n" for row, (source, _) in enumerate(PAIRS))
    data.write_text("".join(rows), encoding="utf-8")
    for size, steps in [(8, 1), (4, 2)]:
        overrides = {
            **SGD,
            "model.module.dropout": 0,
            "data_loader": {"batch_size": size},
            "trainer.num_gradient_accumulation_steps": steps,
        }
        trained(tmp_path / f"by_{size}", tiny_checkpoint, data, overrides)

    assert_same_weights(tmp_path / "by_4/best.th", tmp_path / "by_8/best.th", tolerance=1e-5)


def test_gradient_checkpointing_changes_no_weight(tmp_path, tiny_checkpoint, pairs_file):
    overrides = {
        **SGD,
        "data_loader": {"batch_size": 8},
        "model.module.dropout": 0.2,
        "model.disagreement": {"terms": ["output"]},
    }
    plain = trained(tmp_path / "plain", tiny_checkpoint, pairs_file, overrides)
    overrides["model.checkpoint_wrapper"] = {"type": "torch"}
    function = torch.utils.checkpoint.CheckpointFunction
    with mock.patch.object(function, "backward", wraps=function.backward) as recomputation:
        wrapped = trained(tmp_path / "wrapped", tiny_checkpoint, pairs_file, overrides)

    assert recomputation.called
    assert_same_weights(wrapped / "best.th", plain / "best.th", tolerance=1e-5)
