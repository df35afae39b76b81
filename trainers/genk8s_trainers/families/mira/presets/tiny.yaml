# Seconds on made-up balls, without a pretrained encoder: for tests, and for trying a cluster.
data: {builtin: balls, builtin_count: 16, held_out: 0.25, image_size: 12, views: 2, views_per_object: 4, distance: [1.5, 2]}
encoder: {name: null, source_size: 8}
model: {camera_embed_dim: 8, decoder_hidden_dim: 16, num_layers: 1, num_heads: 2, triplane_feat_res: 2, triplane_dim: 4, field_dim: 16, extent: 0.6}
render: {size: 12, samples_per_ray: 8}
loss: {lpips_weight: 0, mask_weight: 1}
train: {steps: 20, global_batch: 8, micro_batch: 2}
optim: {lr: 0.01, beta2: 0.95}
log: {every_steps: 5}
preview: {count: 2}
eval: {views: 2}
sample: {formats: [gif], frames: 8, mesh_size: 16}
