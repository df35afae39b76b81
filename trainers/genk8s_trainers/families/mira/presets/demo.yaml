# Minutes on two cores: made-up meshes of one or two coloured parts, rendered at 64x64.
data: {builtin: shapes, builtin_count: 1000, image_size: 64, views: 4, views_per_object: 6, distance: [1.8, 2.1]}
encoder: {name: facebook/dinov2-small, source_size: 56, add_pixels: true}
model:
  camera_embed_dim: 32
  decoder_hidden_dim: 64
  num_layers: 2
  num_heads: 4
  triplane_feat_res: 8
  triplane_dim: 16
  field_dim: 32
  extent: 0.6
  density_gain: 10
  init: smooth
  dropout: 0
render: {size: 64, samples_per_ray: 24, chunk_points: 131072}
loss: {lpips_weight: 0, mask_weight: 0.5, patch_size: 9, patch_stride: 5}
train: {steps: 1400, global_batch: 8, micro_batch: 8}
optim: {lr: 0.002, beta2: 0.95, weight_decay: 0.05}
schedule: {name: cosine, warmup_steps: 30, min_ratio: 0.02}
checkpoint: {every_seconds: 30}
log: {every_steps: 50}
preview: {every_steps: 350, count: 8}
eval: {batch: 8, every_steps: 350}
sample: {size: 128, frames: 40, mesh_size: 96, mesh_threshold: 5}
