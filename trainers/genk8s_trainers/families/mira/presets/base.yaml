# The original's config.json, at 4 objects on each of 16 GPUs, with the focal length that its renders have.
data: {name: objaverse, workers: 8, min_crop_area: 0.5, held_out: 0.01}
model: {camera_embed_dim: 1024, decoder_hidden_dim: 1024, num_layers: 6, num_heads: 8, triplane_feat_res: 32, triplane_dim: 80}
render: {samples_per_ray: 128}
train: {epochs: 1000, global_batch: 64, micro_batch: 4, precision: fp16}
optim: {name: adamw8bit, lr: 0.0004, beta2: 0.95, weight_decay: 0.005, clip_norm: 1}
schedule: {name: cosine}
preview: {every_steps: 2000, count: 4}
eval: {batch: 4}
sample: {batch: 4}
