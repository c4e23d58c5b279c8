// The function behind every config in this folder. It returns a whole AllenNLP config, which
// `+ { model+: { ... } }` extends in jsonnet and `-o` changes on the command line.
function(
  model,  // a hub name, a folder or an archive; with `module`, only its tokenizer is used
  prefix=null,  // put before every source, also in prediction; null keeps an archive's own
  epochs=3,
  rate=3e-4,  // the peak learning rate
  device=null,  // null: the first GPU if there is one; -1: the CPU; a list: one process on each
  source_max_tokens=null,  // null keeps an archive's own, and is otherwise 512
  target_max_tokens=null,  // likewise, or 256
  batch_tokens=1024,  // pairs in a batch, times the length of its longest source or target
  batch_size=null,  // a fixed number of pairs instead, in each process
  validation_batch_size=32,
  beam_size=4,
  metrics=['bleu', 'chrf'],  // also 'rouge'; [] validates on the loss alone and skips the search
  module=null,  // the sizes of a model to train from random weights
  train=std.extVar('TRAIN'),
  dev=std.extVar('DEV'),
)
  local distributed = std.isArray(device);
  local limits = std.prune({ source_max_tokens: source_max_tokens, target_max_tokens: target_max_tokens });

  assert !distributed || batch_size != null :
         'With several devices, give batch_size: batches by token count differ in number between processes, and AllenNLP drops the surplus.';

  {
    train_data_path: train,
    validation_data_path: dev,

    dataset_reader: {
      type: 't5heads',
      model_name: model,
      source_prefix: prefix,
      fallback_limits: { source_max_tokens: 512, target_max_tokens: 256 },
    } + limits,

    model: {
      type: 't5heads',
      model_name: model,
      load_weights: module == null,
      // Empty, the block takes everything from the checkpoint, and -o can still reach into it.
      module: if module == null then {} else module,
      beam_search: { beam_size: beam_size, max_steps: target_max_tokens },
      metrics: metrics,
      precision: 'float32',
      label_smoothing: 0.0,
    },

    data_loader: {
      batch_sampler: { sorting_keys: ['source_tokens', 'target_tokens'] } + (
        if batch_size == null
        then { type: 'max_tokens_sampler', max_tokens: batch_tokens }
        else { type: 'bucket', batch_size: batch_size }
      ),
    },
    // `allennlp evaluate` uses this loader too, so it never leaves out or reorders a row.
    validation_data_loader: { batch_size: validation_batch_size, shuffle: false },

    trainer: {
      num_epochs: epochs,
      [if !distributed then 'cuda_device']: device,
      optimizer: { type: 't5heads_adamw', lr: rate, weight_decay: 0.0 },
      learning_rate_scheduler: { type: 't5heads_linear', warmup_steps: 1000 },
      grad_norm: 1.0,
      num_gradient_accumulation_steps: 1,
      validation_metric: '-perplexity',
      checkpointer: { type: 't5heads', keep_most_recent_by_count: 5, keep_from_best: 5 } + (
        // Processes would not agree on the time.
        if distributed then { save_every_num_batches: 1000 } else { save_every_num_seconds: 1800 }
      ),
      callbacks: [
        { type: 'console_logger', should_log_inputs: false },
        { type: 'tensorboard', summary_interval: 10, should_log_parameter_statistics: false },
        // Random weights have no score worth waiting for.
        { type: 't5heads_report', validate_first: module == null, examples: 3, curves: true },
      ],
      // They look for a bias before a batch norm, which no model here has.
      run_confidence_checks: false,
    },

    [if distributed then 'distributed']: { cuda_devices: device },
  }
