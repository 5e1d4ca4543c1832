"""DreamBooth's loss as the paper states it, with diffusers' own pipeline and nothing of this package's."""

import torch
from diffusers import DDPMScheduler, DiffusionPipeline
from diffusers.training_utils import compute_snr
from peft import LoraConfig


def load(base):
    return DiffusionPipeline.from_pretrained(base)


def add_lora(pipeline, rank, alpha, dora, values):
    """With the given values, by our checkpoints' names."""
    targets = {"unet": ["to_q", "to_k", "to_v", "to_out.0"], "text": ["q_proj", "k_proj", "v_proj", "out_proj"]}
    for name, model in models(pipeline).items():
        model.requires_grad_(False)
        model.add_adapter(LoraConfig(r=rank, lora_alpha=alpha, use_dora=dora, target_modules=targets[name[:4]]))
        for key, parameter in model.named_parameters():
            if f"{name}.{key}" in values:
                parameter.data.copy_(values[f"{name}.{key}"])


def models(pipeline):
    return {name: model for name, model in pipeline.components.items() if name.startswith(("unet", "text_encoder"))}


def predict(pipeline, noisy, timesteps, caption, geometry):
    if not hasattr(pipeline, "text_encoder_2"):
        return pipeline.unet(noisy, timesteps, pipeline.encode_prompt(caption, "cpu", 1, False)[0]).sample
    states, _, pooled, _ = pipeline.encode_prompt(caption, device="cpu", do_classifier_free_guidance=False)
    return pipeline.unet(
        noisy, timesteps, states, added_cond_kwargs={"text_embeds": pooled, "time_ids": geometry}
    ).sample


def loss(pipeline, passes, prior_weight=1.0, gamma=None, offset=0.0):
    scheduler, errors = DDPMScheduler.from_config(pipeline.scheduler.config), {False: [], True: []}
    for one in passes:
        for n, caption in enumerate(one["captions"]):
            row = {name: value[n : n + 1] for name, value in one.items() if torch.is_tensor(value)}
            with torch.no_grad():
                posterior = pipeline.vae.encode(row["pixels"].permute(0, 3, 1, 2) / 127.5 - 1).latent_dist
            latents = (posterior.mean + posterior.std * row["latent_draw"]) * pipeline.vae.config.scaling_factor
            noise, timesteps = row["noise"] + offset * row["offset_draw"], (row["time_draw"] * 1000).long()
            is_v = scheduler.config.prediction_type == "v_prediction"
            target = scheduler.get_velocity(latents, noise, timesteps) if is_v else noise
            noisy = scheduler.add_noise(latents, noise, timesteps)
            error = torch.nn.functional.mse_loss(predict(pipeline, noisy, timesteps, caption, row["geometry"]), target)
            if gamma:
                snr = compute_snr(scheduler, timesteps)[0]
                error = error * snr.clamp(max=gamma) / (snr + is_v)
            errors[bool(row["is_prior"])].append(error)
    return torch.stack(errors[False]).mean() + prior_weight * torch.stack(errors[True]).mean()


@torch.no_grad()
def output(pipeline):
    """The denoiser's, for one fixed input and prompt."""
    noisy = torch.randn(1, 4, 8, 8, generator=torch.Generator().manual_seed(0))
    return predict(pipeline, noisy, torch.tensor([500]), "a sks thing", torch.tensor([[32.0, 32, 0, 0, 32, 32]]))
