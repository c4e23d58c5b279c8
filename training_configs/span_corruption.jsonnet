// Adapt t5-small to a kind of text, by going on with T5's pretraining task. TRAIN and DEV are
// plain text. With `module`, as in from_scratch.jsonnet, this pretrains a new model instead.
//   TRAIN=news.txt DEV=other_news.txt allennlp train training_configs/span_corruption.jsonnet -s run
local config = import 't5heads.libsonnet';

config(
  model='google-t5/t5-small',
  epochs=2,
  rate=1e-4,
  source_max_tokens=512,
  target_max_tokens=128,
  batch_size=4,
  validation_batch_size=4,
  metrics=[],  // perplexity alone
) + {
  dataset_reader+: { span_corruption: { density: 0.15, mean_length: 3 } },
  model+: { keep_sentinels: true },  // they show which span an answer fills
}
