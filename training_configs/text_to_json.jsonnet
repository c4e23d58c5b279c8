// Teach a model to turn a request for a table into JSON. T5 has no braces, so add them first.
//   allennlp t5heads add-tokens google/flan-t5-small extended --data examples/bookings_train.jsonl
//   MODEL=extended TRAIN=examples/bookings_train.jsonl DEV=examples/bookings_dev.jsonl \
//     allennlp train training_configs/text_to_json.jsonnet -s run
local config = import 't5heads.libsonnet';

// Jsonnet sorts an object's keys, so the schema is a text: its properties stand in the order that
// the targets have. For a file of your own, write `importstr 'schema.json'`.
local schema = |||
  {
    "type": "object",
    "properties": {
      "name": {"type": "string", "maxLength": 40},
      "guests": {"type": "integer", "minimum": 1, "maximum": 99},
      "day": {"enum": ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]},
      "outside": {"type": "boolean"}
    },
    "required": ["name", "guests", "day", "outside"],
    "additionalProperties": false
  }
|||;

config(
  model=std.extVar('MODEL'),
  epochs=3,
  rate=1e-3,
  source_max_tokens=256,
  target_max_tokens=128,
  batch_tokens=256,
  beam_size=1,
  metrics=['accuracy', 'valid_json'],
) + {
  model+: { beam_search+: { json_schema: schema } },  // The archive keeps it.
}
