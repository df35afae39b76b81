# The network and rates of ir_fm_DIV2K, for photographs that are blurred, noisy and compressed.
data: {name: div2k, resize_size: 256, workers: 16}
model: {num_channels: 128, num_res_blocks: 1, attention_resolutions: [16]}
ir: {degradation: realsr, sigma_pertubation: 0.2, calc_LPIPS: true}
fm_model: {use_cond: true}
loss: {type: l1}
train: {steps: 400000, global_batch: 128, micro_batch: 16, seed: 42, channels_last: true}
optim: {name: adam, lr: 0.0001}
schedule: {name: constant_with_warmup, warmup_steps: 500, drop_at: [300000]}
checkpoint: {every_steps: 2000, snapshot_every: 10000}
log: {every_steps: 100}
preview: {every_steps: 500}
eval: {every_steps: 500, count: 0, held_out_count: 100, batch: 4}
sample: {batch: 16}
