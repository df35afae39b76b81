# The bell-shaped distribution Beta(2, 2).
data: {builtin: beta, synthetic: {a: 2, b: 2}}
diffusion: {lbd: 100, loss_type: kl_simple, z_rescale: true, clip_min: 0, clip_max: 1}
train: {epochs: 600, global_batch: 1000, micro_batch: 1000, seed: 1234}
optim: {lr: 0.001, clip_norm: null}
schedule: {first_update: 1}
ema: {first_update: 1}
log: {every_steps: 100}
preview: {every_steps: 10000, count: 30000}
eval: {count: 100000, batch: 1000}
sample: {batch: 100000}
