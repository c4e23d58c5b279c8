// A small Transformer for comparing kinds of attention on Multi30k, in minutes on a CPU.
//   allennlp t5heads train-tokenizer tokenizer --data multi30k/train.en multi30k/train.de --size 5000
//   TOKENIZER=tokenizer TRAIN=multi30k/train DEV=multi30k/val \
//     allennlp train training_configs/multi30k_small.jsonnet -s run
local config = import 't5heads.libsonnet';

// Or shaw, aposnet, rposnet, linear, gated_linear, gaussian, fnet.
local attention = 'dot_product';

config(
  model=std.extVar('TOKENIZER'),
  epochs=5,
  rate=3e-3,
  source_max_tokens=128,
  target_max_tokens=128,
  batch_size=64,
  validation_batch_size=128,
  metrics=[],  // to score the archive: allennlp evaluate -o '{"model.metrics": ["bleu", "chrf"]}'
  module={
    type: 'transformer',
    hidden_size: 128,
    num_attention_heads: 4,
    attention_head_size: 32,
    feedforward_size: 512,
    num_encoder_layers: 2,
    num_decoder_layers: 2,
    norm_position: 'pre',
    dropout: 0.1,
    attention_dropout: 0.0,
    activation_dropout: 0.0,
    encoder_attention: { type: attention },
    // FNet needs the length of the whole sequence, which a decoder does not know.
    decoder_attention: { type: if attention == 'fnet' then 'dot_product' else attention },
  },
) + {
  dataset_reader+: { source_suffix: '.en', target_suffix: '.de' },
  model+: { label_smoothing: 0.1 },
  data_loader+: { batches_per_epoch: 440 },  // 2,200 steps in all
  trainer+: {
    optimizer+: { betas: [0.9, 0.98] },
    learning_rate_scheduler: { type: 'linear_with_warmup', warmup_steps: 300 },
  },
}
