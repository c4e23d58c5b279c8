// Rows A and B of Table 3 in "Attention Is All You Need": the base model with other heads.
//   A: HEADS=1 KEY_SIZE=512, HEADS=4 KEY_SIZE=128, HEADS=16 KEY_SIZE=32, HEADS=32 KEY_SIZE=16
//   B: HEADS=8 KEY_SIZE=16, HEADS=8 KEY_SIZE=32
//   HEADS=8 KEY_SIZE=16 TOKENIZER=tokenizer TRAIN=train.tsv DEV=dev.tsv \
//     allennlp train training_configs/head_ablation.jsonnet -s run
// Another config can import this file and call it with its own arguments.
function(
  heads=std.parseInt(std.extVar('HEADS')),
  key_size=std.parseInt(std.extVar('KEY_SIZE')),
  value_size=std.ceil(512 / heads),  // in every row, the values together are as wide as the model
)
  (import 'transformer_base.jsonnet') + {
    model+: {
      module+: {
        num_attention_heads: heads,
        attention_head_size: key_size,
        value_head_size: value_size,
      },
    },
  }
