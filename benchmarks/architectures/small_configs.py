"""Architectures from transformers, timm and diffusers, with small configs and random weights.

Each function in `BUILDERS` returns a model and the keyword arguments of one call.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import timm
import torch
import transformers.modeling_utils  # it takes seconds, so it is imported once and not by each worker

Example = tuple[torch.nn.Module, dict[str, Any]]

VOCABULARY, WIDTH, BATCH, LENGTH = 512, 128, 2, 48
ENCODER = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 256}
TEXT = ENCODER | {"vocab_size": VOCABULARY, "pad_token_id": 0}
DECODER = TEXT | {"use_cache": False}
GROUPED = DECODER | {"num_key_value_heads": 2, "head_dim": 32}
EXPERTS = GROUPED | {"num_experts_per_tok": 2}
BART = {
    **{"vocab_size": VOCABULARY, "d_model": WIDTH, "use_cache": False, "pad_token_id": 0},
    **{"encoder_layers": 1, "encoder_attention_heads": 4, "encoder_ffn_dim": 256},
    **{"decoder_layers": 1, "decoder_attention_heads": 4, "decoder_ffn_dim": 256},
}
T5 = {"vocab_size": VOCABULARY, "d_model": WIDTH, "d_kv": 32, "d_ff": 256, "num_layers": 1, "num_heads": 4}
VISION = ENCODER | {"image_size": 64, "patch_size": 8}
AUDIO = ENCODER | {"conv_dim": (32, 32), "conv_stride": (5, 4), "conv_kernel": (10, 4), "layerdrop": 0.0}


def tokens() -> torch.Tensor:
    return torch.randint(3, VOCABULARY, (BATCH, LENGTH))


def text() -> dict[str, Any]:
    return {"input_ids": tokens()}


def padded_text() -> dict[str, Any]:
    mask = torch.ones(BATCH, LENGTH, dtype=torch.long)
    mask[0, -10:] = 0
    return {"input_ids": tokens(), "attention_mask": mask}


def text_pair() -> dict[str, Any]:
    return padded_text() | {"decoder_input_ids": tokens()}


def image() -> dict[str, Any]:
    return {"pixel_values": torch.randn(BATCH, 3, 64, 64)}


def captioned_image() -> dict[str, Any]:
    return text() | image()


def waveform() -> dict[str, Any]:
    return {"input_values": torch.randn(BATCH, 2000)}


def spectrogram() -> dict[str, Any]:
    return {"input_features": torch.randn(BATCH, 80, 100), "decoder_input_ids": tokens()}


def from_transformers(name: str, inputs: Callable[[], dict[str, Any]], config: dict[str, Any]) -> Example:
    model_class = getattr(transformers, name)
    return model_class(model_class.config_class(**config)), inputs()


def from_timm(name: str, config: dict[str, Any]) -> Example:
    return timm.create_model(name, num_classes=16, **config), {"x": torch.randn(8, 3, 64, 64)}


def from_diffusers(name: str, config: dict[str, Any], inputs: dict[str, Any]) -> Example:
    """Each tuple among the inputs is the shape of a random tensor, and each list holds a tensor's values."""
    import diffusers

    model = getattr(diffusers, name)(**config)
    call = {}
    for key, value in inputs.items():
        call[key] = torch.randn(value) if isinstance(value, tuple) else torch.tensor(value)
    return model, call


TRANSFORMERS = {
    "bert": ("BertForMaskedLM", padded_text, TEXT),
    "roberta": ("RobertaForSequenceClassification", padded_text, TEXT),
    "albert": ("AlbertForMaskedLM", padded_text, TEXT),
    "electra": ("ElectraForQuestionAnswering", padded_text, TEXT),
    "distilbert": ("DistilBertForMaskedLM", padded_text, TEXT | {"hidden_dim": 256}),
    "deberta_v2": ("DebertaV2Model", padded_text, TEXT | {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]}),
    "modernbert": ("ModernBertModel", padded_text, TEXT),
    "mpnet": ("MPNetModel", padded_text, TEXT),
    "gpt2": ("GPT2LMHeadModel", text, DECODER),
    "gpt_neox": ("GPTNeoXForCausalLM", text, DECODER),
    "gptj": ("GPTJForCausalLM", text, DECODER | {"rotary_dim": 16}),
    "opt": ("OPTForCausalLM", padded_text, DECODER | {"ffn_dim": 256, "word_embed_proj_dim": WIDTH}),
    "bloom": ("BloomForCausalLM", padded_text, DECODER),
    "falcon": ("FalconForCausalLM", text, DECODER),
    "llama": ("LlamaForCausalLM", text, GROUPED),
    "mistral": ("MistralForCausalLM", padded_text, GROUPED | {"sliding_window": 16, "use_cache": True}),
    "qwen2": ("Qwen2ForCausalLM", text, GROUPED | {"use_cache": True}),
    "qwen3": ("Qwen3ForCausalLM", text, GROUPED),
    "gemma2": ("Gemma2ForCausalLM", text, GROUPED | {"sliding_window": 16}),
    "phi": ("PhiForCausalLM", text, DECODER),
    "phi3": ("Phi3ForCausalLM", text, DECODER),
    "olmo2": ("Olmo2ForCausalLM", text, GROUPED),
    "cohere": ("CohereForCausalLM", text, GROUPED),
    "starcoder2": ("Starcoder2ForCausalLM", text, GROUPED),
    "mixtral": ("MixtralForCausalLM", text, EXPERTS | {"num_local_experts": 4}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", text, EXPERTS | {"num_experts": 8, "moe_intermediate_size": 64}),
    "gpt_oss": ("GptOssForCausalLM", text, EXPERTS | {"num_local_experts": 4, "sliding_window": 16}),
    "t5": ("T5ForConditionalGeneration", text_pair, T5 | {"use_cache": False}),
    "bart": ("BartForConditionalGeneration", text_pair, BART),
    "pegasus": ("PegasusForConditionalGeneration", text_pair, BART),
    "whisper": ("WhisperForConditionalGeneration", spectrogram, BART | {"max_source_positions": 50}),
    "wav2vec2": ("Wav2Vec2ForCTC", waveform, AUDIO),
    "hubert": ("HubertModel", waveform, AUDIO),
    "vit": ("ViTForImageClassification", image, VISION),
    "dinov2": ("Dinov2Model", image, VISION),
    "beit": ("BeitModel", image, VISION | {"use_relative_position_bias": True}),
    "clip": ("CLIPModel", captioned_image, {"text_config": TEXT | {"eos_token_id": 2}, "vision_config": VISION}),
    "siglip": ("SiglipModel", captioned_image, {"text_config": TEXT, "vision_config": VISION}),
    "segformer": ("SegformerForSemanticSegmentation", image, {"depths": [1, 1, 1, 1]}),
}

TIMM = {
    "resnet": ("resnet10t", {}),
    "resnetv2": ("test_resnet", {}),
    "efficientnet": ("test_efficientnet", {}),
    "mobilenetv3": ("mobilenetv3_small_050", {}),
    "byobnet": ("test_byobnet", {}),
    "nfnet": ("test_nfnet", {}),
    "convnext": ("test_convnext", {}),
    "mambaout": ("test_mambaout", {}),
    "pvt_v2": ("pvt_v2_b0", {"depths": (1, 1, 1, 1)}),
    "deit": ("deit_tiny_distilled_patch16_224", {"img_size": 64, "depth": 2, "drop_path_rate": 0.1}),
    "eva02": ("eva02_tiny_patch14_224", {"img_size": 64, "patch_size": 8, "depth": 2}),
    "swin": ("swin_tiny_patch4_window7_224", {"img_size": 64, "window_size": 4, "depths": (2,), "num_heads": (3,)}),
    "inception_next": ("inception_next_atto", {"depths": (1, 1, 1, 1)}),
    "xcit": ("xcit_nano_12_p16_224", {"img_size": 64, "depth": 1, "cls_attn_layers": 1}),
    "cait": ("cait_xxs24_224", {"img_size": 64, "depth": 1, "depth_token_only": 1}),
}

BLOCKS = {"block_out_channels": (32, 64), "layers_per_block": 1}
HEADS = {"num_attention_heads": 4, "attention_head_dim": 32, "num_layers": 1}
LATENTS = {"hidden_states": (BATCH, 4, 16, 16), "timestep": [500, 20]}
PROMPT = {"encoder_hidden_states": (BATCH, 12, 64)}
DIFFUSERS = {
    "unet": (
        "UNet2DModel",
        BLOCKS | {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2},
        {"sample": (BATCH, 3, 16, 16), "timestep": [500, 20]},
    ),
    "conditional_unet": (
        "UNet2DConditionModel",
        {
            **{"block_out_channels": (32,), "layers_per_block": 1, "cross_attention_dim": 64},
            **{"down_block_types": ("CrossAttnDownBlock2D",), "up_block_types": ("UpBlock2D",)},
        },
        {"sample": (BATCH, 4, 16, 16), "timestep": [500, 20]} | PROMPT,
    ),
    "autoencoder_kl": ("AutoencoderKL", {"block_out_channels": (32,)}, {"sample": (BATCH, 3, 16, 16)}),
    "vq_model": ("VQModel", {"block_out_channels": (32,)}, {"sample": (BATCH, 3, 16, 16)}),
    "dit": ("DiTTransformer2DModel", HEADS | {"sample_size": 16}, LATENTS | {"class_labels": [1, 7]}),
    "sd3": (
        "SD3Transformer2DModel",
        HEADS
        | {"sample_size": 16, "in_channels": 4, "out_channels": 4, "num_layers": 2}
        | {"joint_attention_dim": 64, "caption_projection_dim": WIDTH, "pooled_projection_dim": 64},
        LATENTS | PROMPT | {"pooled_projections": (BATCH, 64)},
    ),
    "flux": (
        "FluxTransformer2DModel",
        HEADS
        | {"num_single_layers": 1, "axes_dims_rope": (8, 12, 12)}
        | {"joint_attention_dim": 64, "pooled_projection_dim": 64},
        {"hidden_states": (BATCH, 64, 64), "timestep": [0.5, 0.25], "pooled_projections": (BATCH, 64)}
        | PROMPT
        | {"img_ids": (64, 3), "txt_ids": (12, 3)},
    ),
    "wan": (
        "WanTransformer3DModel",
        HEADS | {"in_channels": 4, "out_channels": 4, "text_dim": 64, "ffn_dim": 256, "rope_max_seq_len": 32},
        LATENTS | PROMPT | {"hidden_states": (BATCH, 4, 2, 16, 16)},
    ),
    "sana": (
        "SanaTransformer2DModel",
        HEADS
        | {"in_channels": 4, "out_channels": 4, "sample_size": 16, "caption_channels": 64}
        | {"num_cross_attention_heads": 4, "cross_attention_head_dim": 32, "cross_attention_dim": WIDTH},
        LATENTS | PROMPT,
    ),
}

BUILDERS: dict[str, Callable[[], Example]] = {
    **{name: partial(from_transformers, *recipe) for name, recipe in TRANSFORMERS.items()},
    **{name: partial(from_timm, *recipe) for name, recipe in TIMM.items()},
    **{name: partial(from_diffusers, *recipe) for name, recipe in DIFFUSERS.items()},
}
