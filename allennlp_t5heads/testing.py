"""The properties that every attention must have, as a suite that your own can run too.

class TestMine(AttentionProperties):
    attention = {"type": "mine"}
"""

from typing import Any, Dict, List, Sequence, Tuple

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

from allennlp_t5heads.attention.site import HeadRecord
from allennlp_t5heads.decoding.module_runner import ModuleRunner
from allennlp_t5heads.engine.rows import Row
from allennlp_t5heads.errors import InputError
from allennlp_t5heads.layers.batches import Tokens
from allennlp_t5heads.t5_module import T5HeadsModule, TransformerModule
from allennlp_t5heads.training.disagreement import TERMS, Disagreement
from allennlp_t5heads.training.objective import Objective
from allennlp_t5heads.training.scheduled_sampling import LinearSampling

POSITIONS = 8
AWKWARD_SIZES = {
    "vocab_size": 13,
    "hidden_size": 10,
    "num_attention_heads": 3,
    "attention_head_size": 4,
    "value_head_size": 5,
    "feedforward_size": 7,
    "num_encoder_layers": 2,
    "num_decoder_layers": 2,
    "max_positions": POSITIONS,
    "dropout": 0.0,
}


def random_tokens(*lengths: int) -> Tokens:
    """Right-padded rows. The padding holds random tokens too, as it must not matter."""
    ids = torch.randint(2, 13, (len(lengths), max(lengths)))
    return Tokens(ids, torch.arange(max(lengths)) < torch.tensor(lengths).unsqueeze(1))


def run(module: T5HeadsModule, source: Tokens, inputs: Tokens) -> Tuple[Tensor, List[HeadRecord]]:
    """Padded logits for these decoder inputs, and every attention's record."""
    records: List[HeadRecord] = []
    decoded = module.decode(*inputs, module.encode(*source, records.append), records.append)
    return decoded.layout.pad(module.logits(decoded.hidden)), records


def _last_row(tokens: Sequence[int], columns: Sequence[int]) -> Row:
    return Row(tokens[-1], tuple(columns))


def assert_close(actual: Tensor, expected: Tensor) -> None:
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-10)


class AttentionProperties:
    """Subclass this in a pytest file, and set `attention` to the config block of your variant."""

    attention: Dict[str, Any]
    encoder_only = False

    @pytest.fixture(params=[T5HeadsModule, TransformerModule], ids=["t5heads", "transformer"])
    def module(self, request: Any) -> T5HeadsModule:
        torch.manual_seed(0)
        module = request.param(
            encoder_attention=self.attention,
            decoder_attention="dot_product" if self.encoder_only else self.attention,
            **AWKWARD_SIZES,
        )
        for weight in module.parameters():
            torch.nn.init.normal_(weight, std=0.5)
        return module.double().eval()

    def test_later_inputs_leave_earlier_outputs_alone(self, module: T5HeadsModule) -> None:
        source, inputs = random_tokens(7, 5), random_tokens(8, 8)
        changed = inputs.ids.clone()
        changed[:, 4:] = 1
        before, after = (run(module, source, i)[0] for i in (inputs, inputs._replace(ids=changed)))
        assert_close(after[:, :4], before[:, :4])
        assert not torch.allclose(after[:, 4:], before[:, 4:])

    def test_padding_and_neighbours_have_no_effect(self, module: T5HeadsModule) -> None:
        source, inputs = random_tokens(5, 8, 1), random_tokens(4, 2, 8)
        # More columns than a position table has rows, but of padding only.
        wider = [Tokens(*(F.pad(part, (0, 3)) for part in side)) for side in (source, inputs)]
        logits, records = run(module, *wider)
        first = Tokens(source.ids[:1, :5], source.mask[:1, :5])
        alone, alone_records = run(module, first, Tokens(inputs.ids[:1, :4], inputs.mask[:1, :4]))
        assert_close(logits[:1, :4], alone)
        for record, alone_record in zip(records, alone_records):
            for term in TERMS.values():
                assert_close(term(record)[: len(term(alone_record))], term(alone_record))

    @torch.no_grad()
    def test_stepwise_decoding_equals_one_pass(self, module: T5HeadsModule) -> None:
        source, beams = random_tokens(7, 4), 3
        runner = ModuleRunner(module, "float32", 13)
        (caches,) = runner.encode(source.unpadded())
        history = torch.zeros(2, beams, 0, 2, dtype=torch.long)  # each token, and its column
        sources = source.rows([0] * beams + [1] * beams)
        for step in range(POSITIONS):
            columns = torch.arange(beams).expand(2, -1) + step * beams
            new = torch.stack([torch.randint(13, (2, beams)), columns], dim=2)
            history = torch.cat([history, new.unsqueeze(2)], dim=2)
            rows = [[_last_row(*beam.t().tolist()) for beam in own] for own in history]
            stepwise = module.logits(runner.hidden_states(caches, rows))
            inputs = history[..., 0].flatten(0, 1)
            assert_close(stepwise, run(module, sources, Tokens(inputs, inputs >= 0))[0][:, -1])
            parents = torch.randint(beams, (2, beams))  # reorders, duplicates and drops
            history = history.gather(1, parents[:, :, None, None].expand_as(history))

    @torch.no_grad()
    def test_sentences_at_different_steps_decode_together(self, module: T5HeadsModule) -> None:
        pairs = [(random_tokens(7), random_tokens(3)), (random_tokens(4), random_tokens(8))]
        runner, caches, last_rows = ModuleRunner(module, "float32", 13), [], []
        for source, target in pairs:
            ((cache,),), (ids,) = runner.encode(source.unpadded()), target.unpadded()
            *rows, last = (_last_row(ids[:n], range(n)) for n in range(1, len(ids) + 1))
            runner.hidden_states([cache], [rows])
            caches.append(cache)
            last_rows.append([last])
        stepwise = module.logits(runner.hidden_states(caches, last_rows))
        assert_close(stepwise, torch.cat([run(module, *pair)[0][:, -1] for pair in pairs]))

    def test_weights_are_zero_where_not_allowed(self, module: T5HeadsModule) -> None:
        source, inputs = random_tokens(7, 3), random_tokens(4, 6)
        for record in run(module, source, inputs)[1]:
            keys = inputs.mask if record.site == "decoder" else source.mask
            allowed = keys[:, None, :].expand(-1, record.weights.size(2), -1)
            allowed = record.queries.pack(allowed.tril() if record.site == "decoder" else allowed)
            weights = record.queries.pack(record.weights.transpose(1, 2))
            assert record.weights.isfinite().all()
            assert (weights * ~allowed.unsqueeze(1) == 0).all()
            if record.softmax:
                assert_close(weights.sum(2), torch.ones_like(weights.sum(2)))

    def test_weights_depend_on_tokens_only_if_they_read_them(self, module: T5HeadsModule) -> None:
        attention = module.encoder.blocks[0].self_attention
        first, second = (
            run(module, random_tokens(7, 5), random_tokens(6, 6))[1][0].weights for _ in range(2)
        )
        reads_tokens = "tokens" in (attention.query_input, attention.key_input)
        assert torch.equal(first, second) != reads_tokens

    def test_length_limit_is_an_error_or_absent(self, module: T5HeadsModule) -> None:
        full, over = random_tokens(POSITIONS), random_tokens(POSITIONS + 1)
        assert run(module, full, full)[0].isfinite().all()
        for stack, pair in ((module.encoder, (over, full)), (module.decoder, (full, over))):
            if stack.positions.limit is None:
                assert run(module, *pair)[0].isfinite().all()
            else:
                with pytest.raises(InputError, match=r"9 tokens.* 8 positions.*max_positions"):
                    run(module, *pair)

    def test_every_parameter_gets_a_finite_gradient(self, module: T5HeadsModule) -> None:
        Objective()(module.train(), random_tokens(7, 5), random_tokens(6, 8)).total.backward()
        for name, weight in module.named_parameters():
            assert weight.grad is not None and weight.grad.isfinite().all(), name

    def test_neutral_settings_give_the_plain_loss(self, module: T5HeadsModule) -> None:
        batch = module.train(), random_tokens(7, 5), random_tokens(6, 8)
        neutral = Objective("float32", 0.0, Disagreement(weight=0.0), LinearSampling(c=0.0))
        assert_close(neutral(*batch).total, Objective()(*batch).total)
