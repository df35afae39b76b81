# Seconds on made-up stripes: for tests, and for trying a cluster.
data: {builtin: stripes, image_size: 8}
tokenizer: {patch: 2, codes: 8}
model: {dim: 16, n_layer: 1, n_head: 2, multiple_of: 16}
train: {steps: 40, global_batch: 16, micro_batch: 4}
optim: {lr: 0.01, beta2: 0.95, weight_decay: 0.05}
schedule: {name: cosine, warmup_steps: 2, min_ratio: 0.05}
log: {every_steps: 5}
preview: {count: 4}
sample: {steps: 6, cfg_scales: [1, 2]}
