# Seconds on made-up counts: for tests, and for trying a cluster.
data: {builtin: poisson, synthetic: {size: 256, mus: [1, 8]}}
diffusion: {timesteps: 10, beta_start: 0.3, logsnr_end: -1}
model: {base_dim: 8, num_layers: 1}
train: {steps: 40, global_batch: 64, micro_batch: 16}
optim: {lr: 0.01}
log: {every_steps: 5}
preview: {count: 64}
eval: {count: 64}
