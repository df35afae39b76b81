# The product of the original's 2D notebook.
data: {builtin: product}
model: {network: mlp, energy_scale: 1}
diffusion: {steps: 100}
train: {steps: 15001, global_batch: 1000, micro_batch: 1000}
optim: {name: adam, lr: 0.001, clip_norm: 0}
schedule: {name: constant}
ema: {decay: 0.999, warmup: false}
log: {every_steps: 100}
preview: {every_steps: 1000, count: 1000}
sample:
  operation: product
  mixture_sharpness: 3.5
  batch: 1000
  mcmc_only: true
  scale_by_beta: false
  damping: 0.5
