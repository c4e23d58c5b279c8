// Fine-tune any T5-family checkpoint. MODEL is a hub name, a folder, or an archive to go on from.
//   MODEL=google/flan-t5-base TRAIN=train.tsv DEV=dev.tsv \
//     allennlp train training_configs/finetune.jsonnet -s run
local config = import 't5heads.libsonnet';

config(
  model=std.extVar('MODEL'),
  prefix=null,  // a text to put before every source; null keeps an archive's own
  epochs=3,
  rate=3e-4,  // 1e-4 suits billions of parameters, and 1e-3 a small model that knows no task yet
  device=null,  // the first GPU if there is one; -1 is the CPU
  batch_tokens=1024,
)
