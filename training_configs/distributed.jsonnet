// Fine-tune Flan-T5-small in two processes, each on its half of the data.
//   OMP_NUM_THREADS=1 TRAIN=train.tsv DEV=dev.tsv \
//     allennlp train training_configs/distributed.jsonnet -s run
// Give each process its share of the cores with OMP_NUM_THREADS.
local config = import 't5heads.libsonnet';

config(
  model='google/flan-t5-small',
  prefix=null,  // or a text to put before every source
  epochs=3,
  rate=3e-4,
  device=[-1, -1],  // two CPU processes, over gloo; [0, 1] is two GPUs, over NCCL
  batch_size=16,  // in each process, so a step sees 32 pairs
)
