// Fine-tune Flan-T5-small. Its vocabulary covers English, German, French and Romanian.
//   TRAIN=train.tsv DEV=dev.tsv allennlp train training_configs/flan_t5_small.jsonnet -s run
local config = import 't5heads.libsonnet';

config(
  model='google/flan-t5-small',
  prefix=null,  // an instruction such as 'translate English to German: ' gives it a head start
  epochs=3,
  rate=3e-4,
  device=null,  // the first GPU if there is one; -1 is the CPU
  batch_tokens=512,
)
