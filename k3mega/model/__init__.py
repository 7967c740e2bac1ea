"""Kimi K3 as megatron-core modules. Start at `stack`, then `kda`, `mla` and `latent_moe`."""
