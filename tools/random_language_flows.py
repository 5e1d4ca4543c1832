"""32 px pipelines with random weights, of the families that read a language model.

Each language model is deeper than the last layer that is read, and no VAE's statistics are 0 and 1. The published
processors need torchvision, so LLaVA's takes their place. The pipelines use only its tokenizer and its chat template.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import diffusers
import torch
import transformers
from diffusers import FlowMatchEulerDiscreteScheduler
from tokenizers.pre_tokenizers import ByteLevel
from torch import nn

import random_models

CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{{ message.content if message.content is string else message.content[0].text }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% if enable_thinking is false %}<think></think>{% endif %}"
    "{% endif %}"
)
WIDTH = 16
HEADS = {"attention_head_dim": 8, "num_attention_heads": 2}
PICTURE_MARKS = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>")
VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": WIDTH}


def chat_tokenizer(more_marks: Sequence[str] = (), **more: Any) -> Any:
    """Spells any text byte by byte. The end of a prompt takes five tokens, as in Qwen's vocabulary."""
    marks = ["<|im_start|>", "<|im_end|>", "assistant", *more_marks]
    tokens = [*sorted(ByteLevel.alphabet()), "<|endoftext|>", *marks]
    vocab = {token: number for number, token in enumerate(tokens)}
    return transformers.Qwen2Tokenizer(
        vocab=vocab, merges=[], extra_special_tokens=marks, chat_template=CHAT_TEMPLATE, **more
    )


def _processor(**more: Any) -> Any:
    images = transformers.CLIPImageProcessorPil()
    return transformers.LlavaProcessor(images, chat_tokenizer(**more), chat_template=CHAT_TEMPLATE)


def seeing_processor(patch: int) -> Any:
    """It has Qwen's image processor, and the marks of a picture."""
    images = transformers.Qwen2VLImageProcessorPil(patch_size=patch, size={"shortest_edge": 1, "longest_edge": 2**24})
    return transformers.LlavaProcessor(images, chat_tokenizer(PICTURE_MARKS), chat_template=CHAT_TEMPLATE)


def picture_ids() -> dict[str, int]:
    """A model's config names that processor's marks like this."""
    names = ("vision_start_token_id", "image_token_id", "vision_end_token_id")
    return dict(zip(names, chat_tokenizer(PICTURE_MARKS).convert_tokens_to_ids(list(PICTURE_MARKS)), strict=True))


def _decoder(layers: int, **more: Any) -> dict[str, Any]:
    return {
        "vocab_size": len(chat_tokenizer()),
        "num_hidden_layers": layers,
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 8,
        "initializer_range": 0.2,  # So that the layers' outputs differ.
        "bos_token_id": None,
        "eos_token_id": None,
        **more,
    }


def _vision_language(kind: Any, layers: int) -> nn.Module:
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [1, 1, 2]}
    vision = VISION | {"deepstack_visual_indexes": [0], "num_position_embeddings": 4}
    return kind(kind.config_class(text_config=_decoder(layers, rope_parameters=rope), vision_config=vision))


def _seeing(kind: Any, patch: int) -> nn.Module:
    """Gives a vision-language model that goes with `seeing_processor`."""
    words = chat_tokenizer(PICTURE_MARKS)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    text = _decoder(2, rope_parameters=rope, vocab_size=len(words))
    vision = VISION | {"deepstack_visual_indexes": [0], "num_position_embeddings": 4, "patch_size": patch}
    vision |= {"initializer_range": 0.2, "fullatt_block_indexes": [0]}
    return _varied(kind(kind.config_class(text_config=text, vision_config=vision, **picture_ids())))


def _varied(model: nn.Module) -> Any:
    """Norms, tables and learned tokens start as ones or zeros, which would hide a wrong use of them."""
    for weight in model.parameters():
        if weight.min() == weight.max():
            weight.data += 0.2 * torch.randn_like(weight)
    return model


def _batch_norm_vae() -> nn.Module:
    autoencoder = diffusers.AutoencoderKLFlux2(
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        block_out_channels=(8, 8, 8),
        layers_per_block=1,
        latent_channels=4,
        norm_num_groups=4,
        sample_size=32,
    )
    autoencoder.bn.running_mean.normal_()
    autoencoder.bn.running_var.uniform_(0.5, 3)
    return autoencoder


def _video_vae(kind: Any, **sizes: Any) -> nn.Module:
    statistics = {"latents_mean": [-0.7, 0.1, 0.9, 0.4], "latents_std": [2.8, 1.4, 0.6, 2.1]}
    usual = {"base_dim": 8, "dim_mult": [1, 2, 2], "temperal_downsample": [False, True]}
    autoencoder = kind(z_dim=4, num_res_blocks=1, **statistics, **(usual | sizes))
    autoencoder.quant_conv.bias.data[4:] -= 5  # A trained VAE's variance is small, so that an image has its latents.
    return autoencoder


def _scaled_vae() -> nn.Module:
    return random_models.vae((8, 8, 8), 32, shift_factor=0.4, scaling_factor=1.5, use_quant_conv=False)


def _qwen_scheduler() -> Any:
    return FlowMatchEulerDiscreteScheduler(
        use_dynamic_shifting=True, max_image_seq_len=8192, max_shift=0.9, shift_terminal=0.02
    )


def _flux2(is_told_guidance: bool) -> nn.Module:
    sizes = {"num_layers": 1, "num_single_layers": 2, "joint_attention_dim": 3 * WIDTH, "axes_dims_rope": (2, 2, 2, 2)}
    return diffusers.Flux2Transformer2DModel(in_channels=16, guidance_embeds=is_told_guidance, **sizes, **HEADS)


def klein(is_distilled: bool = False, tied_head: bool = True) -> Any:
    encoder = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**_decoder(28, tie_word_embeddings=tied_head)))
    noise = FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    return diffusers.Flux2KleinPipeline(
        noise, _batch_norm_vae(), _varied(encoder), chat_tokenizer(), _varied(_flux2(False)), is_distilled
    )


def flux2_dev() -> Any:
    """Mistral's tokenizer pads on the left."""
    vision = {"model_type": "pixtral", "num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8}
    vision |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    config = transformers.Mistral3Config(
        vision_config=vision, text_config=_decoder(31, model_type="mistral"), tie_word_embeddings=False
    )
    encoder = _varied(transformers.Mistral3ForConditionalGeneration(config))
    noise = FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    words = _processor(padding_side="left")
    return diffusers.Flux2Pipeline(noise, _batch_norm_vae(), encoder, words, _varied(_flux2(True)))


def z_image(is_distilled: bool = False) -> Any:
    sizes = {"dim": 48, "n_heads": 2, "n_kv_heads": 2, "axes_dims": [8, 8, 8], "n_layers": 2, "n_refiner_layers": 1}
    model = diffusers.ZImageTransformer2DModel(in_channels=4, cap_feat_dim=WIDTH, **sizes)
    encoder = transformers.Qwen3Model(transformers.Qwen3Config(**_decoder(3)))
    noise = FlowMatchEulerDiscreteScheduler(shift=3.0 if is_distilled else 6.0)
    return diffusers.ZImagePipeline(noise, _scaled_vae(), _varied(encoder), chat_tokenizer(), _varied(model))


def _qwen_transformer(**more: Any) -> nn.Module:
    sizes = {"num_layers": 2, "joint_attention_dim": WIDTH, "axes_dims_rope": (2, 2, 4)}
    return diffusers.QwenImageTransformer2DModel(in_channels=16, out_channels=4, **sizes, **HEADS, **more)


def qwen_image() -> Any:
    model = _qwen_transformer()
    encoder = _varied(_vision_language(transformers.Qwen2_5_VLForConditionalGeneration, 2))
    autoencoder = _video_vae(diffusers.AutoencoderKLQwenImage)
    return diffusers.QwenImagePipeline(_qwen_scheduler(), autoencoder, encoder, chat_tokenizer(), _varied(model))


def qwen_image_edit(version: int | None = None) -> Any:
    kind = diffusers.QwenImageEditPlusPipeline if version else diffusers.QwenImageEditPipeline
    model = _varied(_qwen_transformer(zero_cond_t=version == 2511))
    patch = 56 if version else 7  # The later ones show the encoder each picture at 384 px.
    encoder = _seeing(transformers.Qwen2_5_VLForConditionalGeneration, patch)
    autoencoder = _video_vae(diffusers.AutoencoderKLQwenImage)
    return kind(_qwen_scheduler(), autoencoder, encoder, chat_tokenizer(PICTURE_MARKS), seeing_processor(patch), model)


def qwen_image_21() -> Any:
    """Its pipeline takes the VAE to shrink 16 times, whatever the config says."""
    model = diffusers.QwenImage21Transformer2DModel(
        in_channels=4, out_channels=4, num_layers=2, context_in_dim=WIDTH, axes_dims_rope=(2, 2, 4), **HEADS
    )
    encoder = _seeing(transformers.Qwen3VLForConditionalGeneration, patch=16)
    levels = {"dim_mult": [1] * 5, "temperal_downsample": [False, True, True, True], "decoder_base_dim": 8}
    autoencoder = _video_vae(diffusers.AutoencoderKLQwenImage21, **levels)
    return diffusers.QwenImage21Pipeline(_qwen_scheduler(), autoencoder, encoder, seeing_processor(16), _varied(model))


def krea2(is_distilled: bool = False) -> Any:
    text = {"text_hidden_dim": WIDTH, "num_text_layers": 3, "text_intermediate_size": WIDTH}
    text |= {"text_num_attention_heads": 2, "text_num_key_value_heads": 2}
    model = diffusers.Krea2Transformer2DModel(
        in_channels=16,
        num_layers=2,
        attention_head_dim=8,
        num_attention_heads=4,
        num_key_value_heads=2,
        intermediate_size=32,
        axes_dims_rope=(2, 2, 4),
        num_layerwise_text_blocks=1,
        num_refiner_text_blocks=1,
        **text,
    )
    encoder = _varied(_vision_language(transformers.Qwen3VLModel, 6))
    noise = FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, max_image_seq_len=6400)
    autoencoder = _video_vae(diffusers.AutoencoderKLQwenImage)
    words = chat_tokenizer()
    return diffusers.Krea2Pipeline(noise, autoencoder, encoder, words, _varied(model), (1, 3, 5), is_distilled)


def flux3(is_distilled: bool = False) -> Any:
    sizes = {"num_layers": 1, "num_single_layers": 2, "joint_attention_dim": 8 * WIDTH, "axes_dims_rope": (2, 2, 2, 2)}
    model = diffusers.Flux3Transformer2DModel(16, 16, flow_map=is_distilled, **sizes, **HEADS)
    encoder = _varied(_vision_language(transformers.Qwen3VLForConditionalGeneration, 33))
    pipeline = (diffusers.Flux3DistilledModularPipeline if is_distilled else diffusers.Flux3ModularPipeline)()
    pipeline.update_components(
        transformer=_varied(model), text_encoder=encoder, tokenizer=_processor(), vae=_batch_norm_vae()
    )
    return pipeline


def chroma() -> Any:
    letters = random_models.t5_tokenizer()
    text = transformers.T5Config(vocab_size=len(letters), d_model=WIDTH, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    sizes = {"num_layers": 2, "num_single_layers": 2, "joint_attention_dim": WIDTH, "axes_dims_rope": (2, 2, 4)}
    sizes |= {"approximator_hidden_dim": 16, "approximator_layers": 1}
    model = _varied(diffusers.ChromaTransformer2DModel(in_channels=16, **sizes, **HEADS))
    noise = FlowMatchEulerDiscreteScheduler(shift=3.0)
    autoencoder = _scaled_vae()
    autoencoder.encoder.conv_out.bias.data[4:] -= 5  # As in `_video_vae`.
    return diffusers.ChromaPipeline(noise, autoencoder, transformers.T5EncoderModel(text), letters, model)


def anima() -> Any:
    letters = random_models.t5_tokenizer()
    sizes = {"num_layers": 2, "text_embed_dim": WIDTH, "adaln_lora_dim": 8, "rope_scale": (1.0, 4.0, 4.0)}
    sizes |= {"num_attention_heads": 2, "attention_head_dim": 12, "extra_pos_embed_type": None}
    adapter = diffusers.AnimaTextConditioner(WIDTH, WIDTH, WIDTH, 1, 2, 1, len(letters), min_sequence_length=288)
    pipeline = diffusers.AnimaModularPipeline()
    pipeline.update_components(
        transformer=_varied(diffusers.CosmosTransformer3DModel(4, 4, **sizes)),
        text_encoder=_varied(transformers.Qwen3Model(transformers.Qwen3Config(**_decoder(2)))),
        text_conditioner=_varied(adapter),
        tokenizer=chat_tokenizer(),
        t5_tokenizer=letters,
        vae=_video_vae(diffusers.AutoencoderKLQwenImage),
        scheduler=FlowMatchEulerDiscreteScheduler(shift=3.0),
    )
    return pipeline


def ovis() -> Any:
    """The package has no family for it, so it serves as the manual's example of a new one."""
    sizes = {"num_layers": 1, "num_single_layers": 2, "joint_attention_dim": WIDTH, "axes_dims_rope": (2, 2, 4)}
    model = diffusers.OvisImageTransformer2DModel(in_channels=16, out_channels=16, **sizes, **HEADS)
    encoder = transformers.Qwen3Model(transformers.Qwen3Config(**_decoder(2)))
    noise = FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    return diffusers.OvisImagePipeline(noise, _scaled_vae(), encoder, chat_tokenizer(), model)


BUILDERS: dict[str, Callable[[], Any]] = {
    "flux2-klein": klein,
    "flux2-klein-distilled": partial(klein, is_distilled=True),
    "flux2-dev": flux2_dev,
    "z-image": z_image,
    "z-image-distilled": partial(z_image, is_distilled=True),
    "qwen-image": qwen_image,
    "qwen-image-edit": qwen_image_edit,
    "qwen-image-edit-2509": partial(qwen_image_edit, 2509),
    "qwen-image-edit-2511": partial(qwen_image_edit, 2511),
    "flux-kontext": lambda: diffusers.FluxKontextPipeline(**random_models.tiny("flux").components),
    "qwen-image-21": qwen_image_21,
    "krea2": krea2,
    "krea2-distilled": partial(krea2, is_distilled=True),
    "flux3-klein": flux3,
    "flux3-klein-distilled": partial(flux3, is_distilled=True),
    "chroma": chroma,
    "anima": anima,
    "ovis": ovis,
}


def tiny(name: str) -> Any:
    """A distilled model has its base's text encoder and VAE, and a transformer of its own."""
    torch.manual_seed(0)
    pipeline = BUILDERS[name]()
    if name.endswith("-distilled"):
        base = tiny(name.removesuffix("-distilled"))
        for component in ("text_encoder", "vae"):
            getattr(pipeline, component).load_state_dict(getattr(base, component).state_dict())
        for weight in pipeline.transformer.parameters():
            weight.data += 0.05 * torch.randn_like(weight)
    return pipeline
