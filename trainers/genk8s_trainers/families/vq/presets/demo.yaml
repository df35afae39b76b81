# Minutes on two cores: 32x32 crops of photographs as 8x8 codes.
data: {builtin: photos, image_size: 32}
model:
  ch: 32
  encoder_ch_mult: [1, 1, 2]
  decoder_ch_mult: [1, 1, 2]
  z_channels: 32
  codebook_size: 512
  codebook_embed_dim: 8
reseed: {enabled: true}
train: {steps: 2000, global_batch: 8, micro_batch: 8}
optim: {name: adam, lr: 0.001, beta2: 0.95}
schedule: {name: cosine, warmup_steps: 50, min_ratio: 0.05}
checkpoint: {every_seconds: 30}
log: {every_steps: 50}
preview: {every_steps: 500}
