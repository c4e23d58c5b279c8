// Fine-tune ByT5-small, which reads bytes: any script, and robust to misspellings.
//   TRAIN=train.tsv DEV=dev.tsv allennlp train training_configs/byt5_small.jsonnet -s run
local config = import 't5heads.libsonnet';

config(
  model='google/byt5-small',
  prefix=null,  // or a text to put before every source
  epochs=5,
  rate=5e-4,
  device=null,  // the first GPU if there is one; -1 is the CPU
  // A token is one byte of UTF-8: a Russian letter takes two, and a Chinese character three.
  source_max_tokens=1024,
  target_max_tokens=512,
  batch_tokens=2048,
  validation_batch_size=8,
)
