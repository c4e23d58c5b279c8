// Answer questions on a paragraph, from files in SQuAD's format. T5 knows this template already.
//   TRAIN=train-v1.1.json DEV=xquad.en.json allennlp train training_configs/squad.jsonnet -s run
local config = import 't5heads.libsonnet';

config(
  model='google-t5/t5-small',
  epochs=1,
  rate=1e-4,
  source_max_tokens=512,
  target_max_tokens=32,
  beam_size=1,
  metrics=['squad'],
) + {
  dataset_reader+: { source_template: 'question: {question} context: {context}' },
}
