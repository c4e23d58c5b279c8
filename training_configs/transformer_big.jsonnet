// The big model of "Attention Is All You Need". It is run as transformer_base.jsonnet is, and
// the paper averages its last 20 checkpoints.
(import 'transformer_base.jsonnet') + {
  model+: {
    module+: { hidden_size: 1024, num_attention_heads: 16, feedforward_size: 4096, dropout: 0.3 },
  },
  trainer+: {
    num_epochs: 300,  // of 1,000 steps each
    checkpointer+: { keep_most_recent_by_count: 20 },
  },
}
