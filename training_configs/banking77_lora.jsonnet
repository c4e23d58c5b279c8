// banking77.jsonnet with LoRA: the model is frozen, and only small added matrices are trained.
//   TRAIN=banking77/train.csv DEV=banking77/test.csv \
//     allennlp train training_configs/banking77_lora.jsonnet -s run
(import 'banking77.jsonnet') + {
  // So small a model needs adapters on every layer: on queries and values alone it learns much less.
  model+: { lora: { rank: 16, alpha: 32, targets: ['query', 'key', 'value', 'output', 'wi_0', 'wi_1', 'wo'] } },
  trainer+: { optimizer+: { lr: 2e-3 } },
}
