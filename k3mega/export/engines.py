"""What known engines would refuse in an export, or compute differently. `docs/export.md` says how each is known."""

from collections.abc import Iterator

from k3mega.config.model import L2_EPS, ModelConfig
from k3mega.hf.names import FolderForm


def _llama_cpp_refuses(model: ModelConfig, form: FolderForm) -> Iterator[str]:
    kda, moe = model.kda, model.moe
    causes = {
        "the flat layout": form == "flat",
        "model.kda.heads other than model.mla.heads": kda.heads != model.mla.heads,
        "model.moe.every other than 1": moe.every != 1,
        "a model with only one kind of attention": len(set(map(model.is_mla, range(model.layers)))) == 1,
        "a Kimi Linear with model.mla.q_rank": form == "kimi_linear" and bool(model.mla.q_rank),
        "more than 512 layers": model.layers > 512,
        "more than 1,024 experts": moe.experts > 1024,
    }
    if form != "kimi_linear":
        causes |= {
            "model.attn_res_block=null": not model.attn_res_block,
            "model.activation without both caps": not (model.activation.gate_cap and model.activation.up_cap),
            "model.kda.full_rank_gate=false": not kda.full_rank_gate,
        }
    return (cause for cause, applies in causes.items() if applies)


def engine_notes(
    model: ModelConfig, form: FolderForm, quantised: bool, has_byte_tokenizer: bool, with_mtp: bool = False
) -> Iterator[str]:
    refused = [*_llama_cpp_refuses(model, form), *["the byte tokenizer"] * has_byte_tokenizer]
    eps, bound = model.norm_eps, model.kda.gate_lower_bound
    if refused:
        yield f"llama.cpp refuses {'; '.join(refused)}."
    if eps != L2_EPS:
        yield f"llama.cpp gives KDA's query and key norms model.norm_eps={eps:g}, not 1e-06, so its logits differ."
    if eps != model.mla.norm_eps:
        yield (
            f"vLLM, SGLang and llama.cpp give MLA's latent norms model.norm_eps={eps:g}, not "
            f"model.mla.norm_eps={model.mla.norm_eps:g}, so their logits differ."
        )
    if form == "kimi_linear" and model.moe_layers and model.moe.top_k == 1:
        yield "llama.cpp gives a Kimi Linear with model.moe.top_k=1 other logits."
    if quantised:
        yield "llama.cpp keeps MXFP4 weights exactly, but rounds the activations that meet them, so its logits differ."
    if bound is not None and bound < -5:
        yield f"vLLM refuses model.kda.gate_lower_bound={bound:g}, which is below -5."
    if form == "flat":
        yield "vLLM does not know the flat layout's architecture. The nested one suits every engine."
    if with_mtp:
        yield "Only k3mega is known to use the MTP layer. transformers passes over it, and other engines are untried."
