// banking77.jsonnet with LoRA: the model is frozen, and only small added matrices are trained.
//   TRAIN=banking77/train.csv DEV=banking77/test.csv \
//     allennlp train training_configs/banking77_lora.jsonnet -s run
(import 'banking77.jsonnet') + {
  model+: { lora: { rank: 16, alpha: 32, dropout: 0.0, targets: ['query', 'value'] } },
  trainer+: { optimizer+: { lr: 3e-3 } },
}
