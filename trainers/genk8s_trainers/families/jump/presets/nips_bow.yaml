# The NIPS papers, as word counts.
data: {name: nips}
train: {epochs: 600, global_batch: 128, micro_batch: 128, seed: 1234}
optim: {lr: 0.001, clip_norm: 1.0}
schedule: {first_update: 1}
ema: {first_update: 1}
log: {every_steps: 100}
preview: {every_steps: 5600, count: 1024}
eval: {count: 1024, batch: 128}
sample: {batch: 1024}
