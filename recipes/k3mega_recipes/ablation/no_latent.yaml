# Routed experts at the full width. The model grows.
model:
  moe: {latent_size: null}
