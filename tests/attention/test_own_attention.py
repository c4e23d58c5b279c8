"""Runs the code and the command of docs/own-attention.md."""

import re
import shlex
import sys
from pathlib import Path
from types import ModuleType

from allennlp_t5heads import T5HeadsPredictor

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "own-attention.md").read_text(encoding="utf-8")
VARIANT, SUITE = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)

sys.modules["distance_attention"] = variant = ModuleType("distance_attention")
exec(VARIANT, variant.__dict__)
exec(SUITE, globals())  # defines TestDistance, which pytest collects


def test_the_pages_command_trains_it(run_allennlp, tiny_checkpoint, pairs_file, tmp_path):
    overrides = shlex.split(re.search(r"-o ('.*')", PAGE).group(1))[0]
    overrides = overrides[:-1] + ', "trainer.num_epochs": 1, "model.metrics": []}'
    result = run_allennlp(
        *("train", ROOT / "training_configs" / "from_scratch.jsonnet", "-s", tmp_path / "run"),
        *("--include-package", "distance_attention", "-o", overrides),
        env={"TOKENIZER": tiny_checkpoint, "TRAIN": pairs_file, "DEV": pairs_file},
    )
    assert result.returncode == 0, result.stderr
    module = T5HeadsPredictor.load(tmp_path / "run" / "model.tar.gz").model.t5
    first_slope = module.decoder.blocks[0].self_attention.slopes.flatten()[0].item()
    assert first_slope != 2.0 and abs(first_slope - 2.0) < 0.1
