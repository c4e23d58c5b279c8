"""Peak memory of a random model of a billion parameters, stored in bfloat16.

It has flan-t5-large's sizes, with 32 layers in each stack. Each job is a process of its own.
"""

import argparse
import logging
from pathlib import Path
from typing import Any, Dict, List

from harness import (
    FLAN,
    cuda_device,
    describe_machine,
    in_own_process,
    markdown_table,
    news_sample,
    parse_arguments,
    peak_megabytes,
)
from lora import LORA
from train import Batch, Ours, multi30k_batches

SIZES = {
    "hidden_size": 1024,
    "num_attention_heads": 16,
    "feedforward_size": 2816,
    "num_encoder_layers": 32,
    "num_decoder_layers": 32,
}


def write_model(archive: Path) -> int:
    import torch

    from allennlp_t5heads import read_checkpoint, write_archive
    from allennlp_t5heads.layers.lazy import LazyTensor, LazyWeights
    from allennlp_t5heads.modules.encoder_decoder import EncoderDecoder

    def random(shape: torch.Size) -> LazyTensor:
        def make() -> torch.Tensor:
            return (torch.rand(shape) - 0.5) * shape[-1] ** -0.5 + (len(shape) == 1)

        return LazyTensor(shape, torch.float32, make)

    torch.manual_seed(0)
    small = read_checkpoint(FLAN, lazy=True)
    geometry = small.geometry.replace(**SIZES)
    empty = EncoderDecoder.from_geometry(geometry, initialize=False)
    weights = LazyWeights({name: random(each.shape) for name, each in empty.named_parameters()})
    model = small.replace(geometry=geometry, weights=weights)
    write_archive(model, archive, force=True, precision="bfloat16")
    return model.num_parameters


def predict(archive: Path, texts: List[str]) -> Dict[str, Any]:
    from allennlp_t5heads import T5HeadsPredictor

    logging.disable(logging.WARNING)  # of outputs that reach the limit
    imports = peak_megabytes()
    predictor = T5HeadsPredictor.load(archive, cuda_device=cuda_device())
    predictor.generate(texts, beam_size=1, min_steps=32, max_steps=32)
    return _row(f"{len(texts)} news lines at once, 32 tokens each", imports)


def train(archive: Path, batch: Batch) -> Dict[str, Any]:
    import allennlp_t5heads  # noqa: F401

    imports = peak_megabytes()
    Ours(str(archive), (512, 512), {"lora": LORA, "precision": "bfloat16"}).step(batch)
    return _row(f"a LoRA step on {len(batch)} pairs", imports)


def _row(job: str, imports: float) -> Dict[str, Any]:
    peak = peak_megabytes()
    return {"Job": job, "Peak MB": f"{peak:.0f}", "Above imports": f"{peak - imports:.0f}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds wmt/ and multi30k/")
    parser.add_argument("--work", type=Path, default=Path("runs/bench"), help="needs 4 GB")
    args = parse_arguments(parser)
    args.work.mkdir(parents=True, exist_ok=True)
    archive = args.work / "billion.tar.gz"
    parameters = in_own_process(write_model, archive)
    (batch,) = multi30k_batches(args.data, 1, grouped=False)
    rows = [
        in_own_process(predict, archive, news_sample(args.data, "en")[:32]),
        in_own_process(train, archive, batch),
    ]
    archive.unlink()
    print(f"{describe_machine('torch', 'peft')}; {parameters:,} parameters\n")
    print(markdown_table(rows))


if __name__ == "__main__":
    main()
