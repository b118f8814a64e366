"""A diffusers pipeline whose transformer compiles one block, and uses it for all the others."""

import torch

from compile_gate import Call, Context, Workload, case


@case(requires="diffusers", fullgraph=True)
def pipeline(ctx: Context) -> Workload:
    from diffusers import AutoencoderKL, FlowMatchEulerDiscreteScheduler, FluxPipeline, FluxTransformer2DModel

    heads = {"num_attention_heads": 2, "attention_head_dim": 16, "axes_dims_rope": (4, 4, 8)}
    text = {"joint_attention_dim": 32, "pooled_projection_dim": 32}
    transformer = FluxTransformer2DModel(in_channels=16, num_layers=0, num_single_layers=4, **heads, **text)
    no_text_models = dict.fromkeys(["text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"])
    scheduler, vae = FlowMatchEulerDiscreteScheduler(), AutoencoderKL(shift_factor=0.0)
    pipe = FluxPipeline(scheduler, vae, transformer=transformer, **no_text_models).to(ctx.device)
    pipe.set_progress_bar_config(disable=True)
    pipe.transformer.compile_repeated_blocks(**ctx.compile_kwargs)

    prompt, pooled, noise = (torch.randn(1, *shape, device=ctx.device) for shape in ((8, 32), (32,), (64, 16)))
    inputs = {"prompt_embeds": prompt, "pooled_prompt_embeds": pooled, "latents": noise}
    call = Call(**inputs, height=16, width=16, num_inference_steps=4, output_type="latent")
    return Workload(pipe, [call], self_compiled=True, state=[transformer])
