# Minutes on two cores: the pixel counts of 1,797 digits, or with data.path a table of any width and units.
data: {builtin: digits, rescale: true}
diffusion:
  decay_schedule: logsnr_linear
  lbd: null
  logsnr_start: 9
  logsnr_end: -7
  timesteps: 200
  trapezoid: true
  pred_type: ratio
  loss_type: kl_alpha
  z_rescale: true
model: {base_dim: 256, num_layers: 2, temb_dim: 64, transform: log}
train: {steps: 4000, global_batch: 256, micro_batch: 256}
optim: {lr: 0.002}
schedule: {name: cosine, warmup_steps: 50}
ema: {decay: 0.995}
checkpoint: {every_seconds: 30}
log: {every_steps: 200}
preview: {every_steps: 2000, count: 1000}
eval: {count: 2000, batch: 256}
sample: {batch: 1024, in_range: true}
