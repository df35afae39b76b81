# Seconds on made-up stripes: for tests, and for trying a cluster.
data: {builtin: stripes, image_size: 8, crop_range: 1}
model: {ch: 32, encoder_ch_mult: [1, 1], decoder_ch_mult: [1, 1], z_channels: 8, codebook_size: 16, codebook_embed_dim: 4}
reseed: {enabled: true, patience: 2}
train: {steps: 20, global_batch: 8, micro_batch: 2}
optim: {name: adam, lr: 0.002, beta2: 0.95}
log: {every_steps: 5}
preview: {count: 4}
