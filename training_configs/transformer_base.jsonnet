// The base model of "Attention Is All You Need", with the paper's recipe. It needs a GPU.
//   allennlp t5heads train-tokenizer tokenizer --data train.tsv --size 37000
//   TOKENIZER=tokenizer TRAIN=train.tsv DEV=dev.tsv \
//     allennlp train training_configs/transformer_base.jsonnet -s run
//   allennlp t5heads average run averaged.tar.gz --last 5
local config = import 't5heads.libsonnet';

config(
  model=std.extVar('TOKENIZER'),
  epochs=100,  // of 1,000 steps each
  source_max_tokens=128,
  target_max_tokens=128,
  batch_tokens=5000,
  metrics=['bleu'],
  module={
    type: 'transformer',
    hidden_size: 512,
    num_attention_heads: 8,
    attention_head_size: 64,
    feedforward_size: 2048,
    num_encoder_layers: 6,
    num_decoder_layers: 6,
    norm_position: 'post',
    positions: 'sinusoidal',
    dropout: 0.1,  // on the embeddings and on each sublayer's output
    attention_dropout: 0.0,
    activation_dropout: 0.0,
    encoder_attention: { type: 'dot_product' },
    decoder_attention: { type: 'dot_product' },
  },
) + {
  model+: {
    label_smoothing: 0.1,
    beam_search+: { extra_steps: 50, final_sequence_scorer: { type: 'gnmt', alpha: 0.6 } },
  },
  data_loader+: { batches_per_epoch: 1000 * $.trainer.num_gradient_accumulation_steps },
  trainer+: {
    num_gradient_accumulation_steps: 5,  // 25,000 tokens a side in each step
    optimizer: { type: 't5heads_adamw', betas: [0.9, 0.98], eps: 1e-9, weight_decay: 0.0 },
    learning_rate_scheduler: {  // it sets the rate itself
      type: 'noam',
      model_size: $.model.module.hidden_size,
      warmup_steps: 4000,
    },
    grad_norm: false,
  },
}
