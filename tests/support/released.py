"""The architecture's values in the `config.json` of moonshotai/Kimi-K3 and of Kimi Linear 48B."""


def _layers(count, heads, **more):
    """Both count from 1, and have full attention in every fourth layer and the last."""
    full = [*range(4, count, 4), count]
    kda = [layer for layer in range(1, count + 1) if layer not in full]
    linear = {"full_attn_layers": full, "kda_layers": kda, "num_heads": heads, "head_dim": 128}
    return {
        "num_hidden_layers": count,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "linear_attn_config": linear | {"short_conv_kernel_size": 4} | more,
    }


_BOTH = {
    "model_type": "kimi_linear",
    "vocab_size": 163_840,
    "rms_norm_eps": 1e-5,
    "first_k_dense_replace": 1,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "mla_use_nope": True,
    "moe_renormalize": True,
}
RELEASED_K3 = {
    "model_type": "kimi_k3",
    "text_config": {
        **_BOTH,
        **_layers(93, 96, gate_lower_bound=-5.0, use_full_rank_gate=True),
        "hidden_size": 7168,
        "intermediate_size": 33_792,
        "attn_res_block_size": 12,
        "hidden_act": "situ",
        "activation_situ_beta": 4.0,
        "activation_situ_linear_beta": 25.0,
        "q_lora_rank": 1536,
        "mla_use_output_gate": True,
        "num_experts": 896,
        "num_experts_per_token": 16,
        "num_shared_experts": 2,
        "moe_intermediate_size": 3072,
        "routed_expert_hidden_size": 3584,
        "latent_moe_use_norm": True,
        "routed_scaling_factor": 1.0,
    },
}
RELEASED_KIMI_LINEAR = {
    **_BOTH,
    **_layers(27, 32),
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "hidden_act": "silu",
    "num_experts": 256,
    "num_experts_per_token": 8,
    "num_shared_experts": 1,
    "moe_intermediate_size": 1024,
    "routed_scaling_factor": 2.446,
}
