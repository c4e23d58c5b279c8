// Fine-tune mT5-XL (3.7 billion parameters), sharded over four GPUs.
//   TRAIN=train.tsv DEV=dev.tsv allennlp train training_configs/mt5_xl.jsonnet -s run
// By count, weights, gradients and AdamW's state take 60 GB, so 15 GB on each of the four.
// A checkpoint takes 45 GB of disk, and the folder holds up to 150 GB during a save.
local config = import 't5heads.libsonnet';

config(
  model='google/mt5-xl',
  epochs=3,
  rate=3e-4,
  device=[0, 1, 2, 3],
  batch_size=8,  // in each process, so with the accumulation below a step sees 128 pairs
  validation_batch_size=64,  // A search gathers the decoder for each token, whatever the batch.
  beam_size=1,
) + {
  distributed+: { ddp_accelerator: { type: 't5heads_fsdp' } },
  model+: { precision: 'bfloat16', checkpoint_wrapper: { type: 'torch' } },
  trainer+: {
    num_gradient_accumulation_steps: 4,
    checkpointer+: { keep_most_recent_by_count: 2, keep_from_best: 1 },
  },
}
