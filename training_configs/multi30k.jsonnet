// Fine-tune Flan-T5-small on Multi30k English to German, in a few minutes on a CPU.
// TRAIN and DEV are the stems of parallel files: multi30k/train.en, multi30k/train.de and so on.
//   TRAIN=multi30k/train DEV=multi30k/val allennlp train training_configs/multi30k.jsonnet -s run
local config = import 't5heads.libsonnet';

config(
  model='google/flan-t5-small',
  prefix='translate English to German: ',
  epochs=1,
  rate=1e-3,
  source_max_tokens=128,
  target_max_tokens=96,
  batch_tokens=512,
  beam_size=1,
) + {
  dataset_reader+: { source_suffix: '.en', target_suffix: '.de' },
  // About a tenth of the pairs; null takes them all.
  data_loader+: { batches_per_epoch: 150 },
}
