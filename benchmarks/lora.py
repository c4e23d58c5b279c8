"""Time LoRA training steps by us and by transformers with peft, with peak memory.

Both adapt the queries and values at rank 8, with the model's dropout and fused AdamW, on the same
batches of Multi30k. Each runs in its own process, and its first step is a warm-up.
"""

import argparse
from pathlib import Path
from typing import Any, Dict, Tuple

from harness import describe_machine, device, has_bfloat16, markdown_table, parse_arguments
from train import Batch, Entry, Ours, Transformers, multi30k_batches, race

LORA = {"rank": 8, "alpha": 16, "targets": ["query", "value"]}


class Peft(Transformers):
    def __init__(self, name: str, limits: Tuple[int, int], keys: Dict[str, Any]) -> None:
        import torch
        from peft import LoraConfig, get_peft_model

        super().__init__(name, limits, keys)
        self.is_narrow = keys.get("precision") == "bfloat16"
        self.model = self.model.bfloat16() if self.is_narrow else self.model
        numbers = {"r": LORA["rank"], "lora_alpha": LORA["alpha"]}
        config = LoraConfig(task_type="SEQ_2_SEQ_LM", target_modules=["q", "v"], **numbers)
        self.model = get_peft_model(self.model, config)
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, lr=1e-4, fused=True)

    def loss(self, batch: Batch) -> Any:
        import torch

        with torch.autocast(torch.device(device()).type, torch.bfloat16, enabled=self.is_narrow):
            return super().loss(batch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds multi30k/")
    parser.add_argument("--model", default="google/flan-t5-base")
    parser.add_argument("--steps", type=int, default=6, help="how many are timed")
    args = parse_arguments(parser)

    narrow = {"precision": "bfloat16"}
    entries = [Entry("transformers with peft, float32", Peft, args.model)]
    if has_bfloat16():  # Without the instructions, torch's bfloat16 products are far slower.
        entries.append(Entry("transformers with peft, bfloat16", Peft, args.model, narrow))
    entries.append(Entry("t5heads, float32", Ours, args.model, {"lora": LORA}))
    entries.append(Entry("t5heads, bfloat16", Ours, args.model, {"lora": LORA, **narrow}))
    batches = multi30k_batches(args.data, 1 + args.steps, grouped=False)
    # One at a time, as together they would not fit in a small machine's memory.
    results = [race([entry], batches)[0] for entry in entries]
    rows = [
        {
            "System": result["label"],
            "Step seconds": f"{result['seconds']:.2f}",
            "× peft": f"{results[0]['seconds'] / result['seconds']:.2f}",
            "Peak MB": f"{result['memory']:.0f}",
            "Memory share": f"{result['memory'] / results[0]['memory']:.2f}",
            "Loss": f"{result['loss']:.4f}",
        }
        for result in results
    ]
    print(f"{describe_machine('torch', 'transformers', 'peft')}; {args.threads} threads\n")
    print(markdown_table(rows))


if __name__ == "__main__":
    main()
