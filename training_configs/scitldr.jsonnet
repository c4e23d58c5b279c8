// Fine-tune Flan-T5-small to sum up a paper's abstract in a sentence, in a few minutes on a CPU.
//   TRAIN=scitldr/train.jsonl DEV=scitldr/dev.jsonl \
//     allennlp train training_configs/scitldr.jsonnet -s run
local config = import 't5heads.libsonnet';

config(
  model='google/flan-t5-small',
  prefix='summarize: ',
  epochs=1,
  rate=5e-4,
  source_max_tokens=512,
  target_max_tokens=64,
  batch_tokens=1024,
  beam_size=1,
  metrics=['rouge'],  // each summary is scored against all of its references
) + {
  data_loader+: { batches_per_epoch: 80 },  // about a sixth of the abstracts; null takes them all
}
