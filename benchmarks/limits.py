"""The least time in which this machine could do the engine's products and read their weights."""

import time
from typing import Any, Callable, List, Tuple

import numpy

# Products a cycle against float32's, with 16-bit integers and with bytes. AVX2 needs a second
# instruction to add them up.
_INTEGER_GAINS = {"avx512": (2, 4), "avx2": (1.5, 1.5), "neon": (1, 4), "portable": (1, 1)}


def machine_rates() -> Tuple[float, float]:
    """Multiplications a second in one large float32 product, and bytes a second from memory."""
    square, tall = numpy.ones((2048, 2048), "f4"), numpy.ones((1 << 17, 512), "f4")
    return 2048**3 / _best(lambda: square @ square), tall.nbytes / _best(lambda: tall @ tall[0])


def _best(job: Callable[[], Any]) -> float:
    times = []
    for _ in range(10):
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return min(times)


class Calls:
    """Counts the rows of each of the engine's passes. Attention is left out of the limit."""

    def __init__(self, predictor: Any) -> None:
        from allennlp_t5heads.engine.native import Engine

        self.sources: List[int] = []
        self.steps: List[int] = []
        self._predictor, encode, step = predictor, Engine.encode, Engine.step

        def counted_encode(engine: Any, sources: Any) -> Any:
            self.sources.append(sum(map(len, sources)))
            return encode(engine, sources)

        def counted_step(engine: Any, caches: Any, rows: Any) -> Any:
            self.steps.append(sum(map(len, rows)))
            return step(engine, caches, rows)

        Engine.encode, Engine.step = counted_encode, counted_step

    def least_seconds(self, products: float, bandwidth: float) -> float:
        module, precision = self._predictor.model.t5, self._predictor.model.precision
        once, each_step = 0, 0
        for name, layer in module.named_modules():
            if ".blocks." in name and hasattr(layer, "in_features"):
                size = layer.in_features * layer.out_features
                reads_source = name.startswith("encoder") or name.endswith(
                    ("enc_dec_attention.key", "enc_dec_attention.value")
                )
                once, each_step = once + size * reads_source, each_step + size * (not reads_source)
        words, in_bytes = _INTEGER_GAINS[self._predictor.kernels]
        # For the blocks and for the output layer: bytes a weight, and the gain on float32.
        blocks, output = {
            "float32": ((4, 1), (2, words)),
            "bfloat16": ((2, 1), (2, 1)),
            "int8": ((1, in_bytes), (1, in_bytes)),
        }[precision]

        def least(rows: int, weights: int, form: Tuple[int, int]) -> float:
            return weights * max(form[0] / bandwidth, rows / products / form[1])

        return sum(least(rows, once, blocks) for rows in self.sources) + sum(
            least(rows, each_step, blocks) + least(rows, module.lm_head.weight.numel(), output)
            for rows in self.steps
        )
