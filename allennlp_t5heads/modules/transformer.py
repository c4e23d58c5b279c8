"""The Transformer of "Attention Is All You Need": the same layers, with other settings."""

from allennlp.modules.transformer.t5 import T5

from allennlp_t5heads.modules.t5 import T5HeadsModule


@T5.register("transformer")
class TransformerModule(T5HeadsModule):
    """The defaults are the paper's base model."""

    defaults = {
        "bias": True,
        "norm": "layer",
        "norm_position": "post",
        "norm_epsilon": 1e-5,
        "positions": "sinusoidal",
        "scale_embeddings": True,
        "scale_energies": True,
        "scale_output": False,
        # The paper's dropout acts on embeddings and residual branches alone.
        "attention_dropout": 0.0,
        "activation_dropout": 0.0,
    }
