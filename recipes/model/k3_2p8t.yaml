vocab: 163_840
hidden: 7168
layers: 93
block: 12
kda_heads: 96
mla_heads: 96
q_rank: 1536
kv_rank: 512
dense_width: 33_792
latent: 3584
expert_width: 3072
experts: 896
top_k: 16
mtp: true
vision: {layers: 27}
