// One Flan-T5-small that writes German and English, from two corpora of different form and size.
// DATA holds multi30k/{train,val}.{en,de} and tatoeba/{train,dev}.tsv, which has English first.
//   DATA=data allennlp train training_configs/two_languages.jsonnet -s run
local config = import 't5heads.libsonnet';
local data = std.extVar('DATA');

config(
  model='google/flan-t5-small',
  epochs=1,
  rate=1e-3,
  source_max_tokens=128,
  target_max_tokens=96,
  batch_tokens=512,
  beam_size=1,
  train={ de: data + '/multi30k/train', en: data + '/tatoeba/train.tsv' },
  dev={ de: data + '/multi30k/val', en: data + '/tatoeba/dev.tsv' },
) + {
  dataset_reader+: {
    parts: {
      de: { source_prefix: 'translate English to German: ', source_suffix: '.en', target_suffix: '.de' },
      en: { source_prefix: 'translate German to English: ', source_field: 1, target_field: 0 },
    },
    mixing_temperature: 3,  // raises Tatoeba's share of the pairs from 6% to 29%
  },
  data_loader+: { batches_per_epoch: 150 },  // a few minutes on a CPU; null takes it all
}
