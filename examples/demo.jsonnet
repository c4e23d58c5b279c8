// What `make demo` trains: few steps at a high rate, and a greedy search.
local config = import '../training_configs/t5heads.libsonnet';

config(model='google/flan-t5-small', epochs=4, rate=1e-3, beam_size=1, metrics=['accuracy', 'chrf']) + {
  trainer+: { checkpointer+: { keep_most_recent_by_count: 1, keep_from_best: 0 } },
}
