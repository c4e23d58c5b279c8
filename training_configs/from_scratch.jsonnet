// Train a small T5 from random weights. Its 6 heads do not divide its width of 256.
//   allennlp t5heads train-tokenizer tokenizer --data train.tsv --size 4000
//   TOKENIZER=tokenizer TRAIN=train.tsv DEV=dev.tsv \
//     allennlp train training_configs/from_scratch.jsonnet -s run
local config = import 't5heads.libsonnet';

config(
  model=std.extVar('TOKENIZER'),  // or any checkpoint, to borrow its tokenizer
  epochs=20,
  rate=2e-3,
  device=null,  // the first GPU if there is one; -1 is the CPU
  source_max_tokens=128,
  target_max_tokens=128,
  module={
    type: 't5heads',
    hidden_size: 256,
    num_attention_heads: 6,
    attention_head_size: 32,
    feedforward_size: 1024,
    num_encoder_layers: 3,
    num_decoder_layers: 3,
    dropout: 0.1,
    encoder_attention: { type: 'dot_product' },
    decoder_attention: { type: 'dot_product' },
  },
) + { model+: { label_smoothing: 0.1 } }
