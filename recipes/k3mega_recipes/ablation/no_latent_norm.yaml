# No RMSNorm between the routed experts' sum and the up-projection.
model:
  moe: {latent_norm: false}
