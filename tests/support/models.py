"""Tiny random actors of real architectures, and checkpoints in the released layout."""

import hashlib
import json

import torch
import transformers as hf
from safetensors.torch import save_file

from remory.engine.loading import load_actor
from remory.model.checkpoint import save_checkpoint
from remory.model.config import parse_config
from remory.model.network import MemoryNetwork
from remory.model.untrained import Shape, new_network, sized_config
from remory.settings import ModelSettings
from remory.training.vocabulary import vocabulary_kinds
from tests.support.tokenizers import VOCABULARY, tiny_tokenizer

WIDTH = 32
_IDS = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 0}
_SIZES = _IDS | {
    "hidden_size": WIDTH,
    "intermediate_size": 48,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 4096,
    "initializer_range": 0.1,
}
_QWEN_HYBRID = _SIZES | {
    "head_dim": 32,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
}
_GLM = _SIZES | {
    "num_key_value_heads": 4,
    "moe_intermediate_size": 16,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "v_head_dim": 8,
    "qk_nope_head_dim": 8,
    "index_topk": 1024,
    "index_head_dim": 8,
    "index_n_heads": 2,
    "linear_head_dim": 8,
    "linear_num_heads": 2,
}
_PER_LAYER_INPUTS = _SIZES | {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 4}
_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": WIDTH}

ARCHITECTURES = {
    "qwen3": lambda: hf.Qwen3ForCausalLM(hf.Qwen3Config(**_SIZES)),
    # The released actors' classes: both mix linear with full attention, and both ship with a vision tower.
    "qwen3_5": lambda: hf.Qwen3_5ForConditionalGeneration(
        hf.Qwen3_5Config(text_config=_QWEN_HYBRID, vision_config=_VISION)
    ),
    "glm5_next": lambda: hf.Glm5NextForConditionalGeneration(
        hf.Glm5NextConfig(text_config=_GLM, vision_config=_VISION | {"projection_intermediate_size": 16})
    ),
    "gemma3": lambda: hf.Gemma3ForCausalLM(
        hf.Gemma3TextConfig(**_SIZES, sliding_window=24, layer_types=["sliding_attention", "full_attention"] * 3)
    ),
    "gemma4": lambda: hf.Gemma4ForConditionalGeneration(
        hf.Gemma4Config(text_config=_PER_LAYER_INPUTS, image_token_id=1021, video_token_id=1022, audio_token_id=1023)
    ),
    "llama4": lambda: hf.Llama4ForCausalLM(hf.Llama4TextConfig(**_SIZES, intermediate_size_mlp=48)),
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**_IDS, n_embd=WIDTH, n_layer=6, n_head=4)),
    "bloom": lambda: hf.BloomForCausalLM(hf.BloomConfig(**_IDS, hidden_size=WIDTH, n_layer=6, n_head=4)),
    "mamba": lambda: hf.MambaForCausalLM(hf.MambaConfig(**_IDS, hidden_size=WIDTH, num_hidden_layers=6)),
}


def write_actor(folder, architecture="qwen3", template="tools", seed=0):
    torch.manual_seed(seed)
    ARCHITECTURES[architecture]().save_pretrained(folder)
    tiny_tokenizer(template).save_pretrained(folder)
    return folder


def raw_config(variant="Q2", **compressor):
    encode = tiny_tokenizer().encode
    envelopes = {
        "student_summary_before_ids": encode("<|im_start|>user\nContext checkpoint:\n"),
        "student_summary_after_ids": encode("<|im_end|>\n"),
        "student_memory_before_ids": encode("<|im_start|>user\nResidual context memory:\n"),
        "student_memory_after_ids": encode("<|im_end|>\n"),
    }
    config = {
        "target_model": "example/tiny-actor",
        "target_revision": "a" * 40,
        "compressor": {
            "architecture": "DFlash2SummaryResidualCompressor" if variant == "Q2" else "Other",
            "hidden_size": WIDTH,
            "target_hidden_size": WIDTH,
            "intermediate_size": 48,
            "num_hidden_layers": 3,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 16,
            "target_layer_ids": [0, 2, 4],
            "compression_ratio": 8,
            "local_window": 2048,
            "max_depth": 4,
            "dflash2": {"block_size": 8, "conv_kernel_size": 2, "conv_group_size": 8},
            **compressor,
        },
    }
    if variant == "G":
        return config | {"schema": "remory_glm53_local_evaluation_v1", "token_contract": envelopes}
    residual = {"block_tokens": 128, "memory_budget": 256}
    return config | {"residual": residual, "summary_contract": envelopes | {"end_token_id": 2}}


def write_checkpoint(folder, config=None, dtype=torch.float32, edit=lambda tensors: None, seed=0):
    config = config or raw_config()
    torch.manual_seed(seed)
    tensors = {
        name: (tensor + 0.1 * torch.randn_like(tensor)).to(dtype)
        for name, tensor in MemoryNetwork(parse_config(config).network).state_dict().items()
    }
    edit(tensors)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    canonical = json.dumps(config, sort_keys=True, separators=(",", ":")).encode()
    manifest = {
        "config_sha256": hashlib.sha256(canonical).hexdigest(),
        "safetensors_sha256": hashlib.sha256((folder / "model.safetensors").read_bytes()).hexdigest(),
    }
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


def write_packing_checkpoint(folder, actor_folder, budget_share=None):
    """A network that packs, with random weights."""
    actor, renderer, _ = load_actor(str(actor_folder), None, ModelSettings(), torch.device("cpu"), torch.float32)
    shape = Shape(architecture="packs", ratio=3)
    config = sized_config(actor, str(actor_folder), None, renderer.derive_layout(), shape)
    config["summary_contract"]["source"] = "extractive"
    config["budget_share"] = budget_share
    kinds = vocabulary_kinds(renderer, actor.vocabulary_size, [range(actor.vocabulary_size)])
    network = new_network(parse_config(config), actor, kinds)
    torch.manual_seed(0)
    for weight in network.writer.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    folder.mkdir(parents=True)
    save_checkpoint(folder, config, network.state_dict())
    return folder
