# Minutes on two cores: the MNIST digits in colours, with captions such as "a red seven".
data: {builtin: coloured_digits}
text: {encoder: google/flan-t5-small, prefix: 4}
tokenizer: {patch: 4, codes: 512}
model:
  dim: 96
  n_layer: 3
  n_head: 3
  multiple_of: 32
  initializer_range: 0.05
  token_dropout_p: 0
  resid_dropout_p: 0
  ffn_dropout_p: 0
train: {steps: 1200, global_batch: 32, micro_batch: 32}
optim: {lr: 0.004, beta2: 0.95, weight_decay: 0.05}
schedule: {name: cosine, warmup_steps: 50, min_ratio: 0.05}
checkpoint: {every_seconds: 30}
log: {every_steps: 50}
preview: {every_steps: 500, count: 20}
sample: {steps: -1, cfg_scales: [3, 2], temperature: 0.9}
