# A minute or two on one core: a ring of 8 Gaussians and a bar, whose product is two of the Gaussians.
data: {builtin: product}
model:
  network: mlp
  energy_scale: 1
  mlp: {n_layers: 2, h_dim: 64}
diffusion: {steps: 100}
train: {steps: 6000, global_batch: 256, micro_batch: 256}
optim: {name: adam, lr: 0.004}
schedule: {name: cosine, warmup_steps: 100}
ema: {decay: 0.998}
checkpoint: {every_seconds: 30}
log: {every_steps: 200}
preview: {every_steps: 2000, count: 1000}
sample: {batch: 1000, mcmc_only: true, scale_by_beta: false, damping: 0.5}
