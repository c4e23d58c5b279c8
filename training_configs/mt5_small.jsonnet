// Fine-tune mT5-small (101 languages; 6 heads of 64 in a width of 512) in 8 GB of memory.
//   TRAIN=train.tsv DEV=dev.tsv allennlp train training_configs/mt5_small.jsonnet -s run
local config = import 't5heads.libsonnet';

config(
  model='google/mt5-small',
  prefix=null,  // mT5 knows no task yet, so a prefix only helps to tell several tasks apart
  epochs=5,
  rate=1e-3,  // high, because it first has to unlearn answering with <extra_id_0>
  device=null,  // the first GPU if there is one; -1 is the CPU
  // Weights, gradients and AdamW's state take 4.8 GB. These two decide the rest.
  batch_tokens=1024,
  validation_batch_size=16,
)
