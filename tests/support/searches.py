"""References for the search that share no code with it."""

import torch
from allennlp.data import Vocabulary

from allennlp_t5heads import T5HeadsModel, T5HeadsPredictor, T5HeadsReader
from allennlp_t5heads.layers.batches import Tokens


def with_block(checkpoint, **block):
    """A predictor whose model has this `beam_search` block."""
    model = T5HeadsModel(Vocabulary.empty(), str(checkpoint), beam_search=block)
    return T5HeadsPredictor(model, T5HeadsReader(str(checkpoint)))


def best_tokens(found):
    return [outputs[0].tokens for outputs in found]


@torch.no_grad()
def next_log_probs(predictor, ids, mask, inputs):
    """By one whole pass of the training path, with the ids that have no text ruled out."""
    module = predictor.model.t5
    decoded = module.decode(inputs, inputs >= 0, module.encode(ids, mask))
    log_probs = module.logits(decoded.layout.pad(decoded.hidden)[:, -1]).log_softmax(1)
    log_probs[:, len(predictor.model.tokenizer) :] = -torch.inf
    return log_probs


def by_allennlp(predictor, texts, search=None):
    """The tokens and scores of every beam, from AllenNLP's own loop."""

    def step(tokens, state):
        state["inputs"] = torch.cat([state["inputs"], tokens.unsqueeze(1)], dim=1)
        return next_log_probs(predictor, **state), state

    module = predictor.model.t5
    ids, mask = Tokens.padded(predictor.reader.encode_sources(texts), "cpu")
    start = torch.full((len(ids),), module.decoder_start_token_id)
    state = {"ids": ids, "mask": mask, "inputs": ids[:, :0]}
    tokens, scores = (search or module.beam_search).search(start, state, step)
    return [[ended(beam, module.eos_token_id) for beam in row] for row in tokens.tolist()], scores


def ended(tokens, end):
    return tokens[: tokens.index(end) + 1] if end in tokens else tokens
