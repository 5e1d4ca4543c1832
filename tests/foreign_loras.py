"""Makes LoRA files as other programs write them, and reads what a run starts from."""

import re

import torch
from safetensors.torch import save_file

from lit_dreambooth.export import merge, single_file
from lit_dreambooth.module import DreamBooth
from lit_dreambooth.weights.components import fill

CPU = torch.device("cpu")
KOHYA = ("lora_down.weight", "lora_up.weight")
PEFT = ("lora_A.weight", "lora_B.weight")


def started_from(base, location, train_text_encoder=True, **keys):
    """The module, its network and the first values of the network's LoRA."""
    model = DreamBooth(str(base), lora_init=str(location), train_text_encoder=train_text_encoder, **keys)
    network = model.model.empty_network(torch.float32)
    first = network.initial_weights(seed=0)
    fill(network, network.prepare(first, CPU), CPU)
    return model, network, {name: first[name] for name in network.trained()}


def merged_from(base, location, **keys):
    model, _, first = started_from(base, location, **keys)
    return merge.merged(model.family, first, model.spec.lora.alpha)


def original_weights(family, changed):
    """The denoiser's matrices and kernels under the original model's names, as the single-file export has them."""
    tensors = single_file.tensors(family, changed, torch.float32)
    prefix = "" if family.name == "FLUX.1" else "model.diffusion_model."
    return {
        name.removeprefix(prefix).removesuffix(".weight"): lazy.load()
        for name, lazy in tensors.items()
        if name.startswith(prefix) and name.endswith(".weight") and len(lazy.shape) > 1
    }


def layer_weights(pipeline):
    return {
        f"{component}.{path}": layer.weight.detach()
        for component, model in pipeline.components.items()
        if isinstance(model, torch.nn.Module) and component != "vae" and "T5" not in type(model).__name__
        for path, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d)
    }


def random_lora(weights, stem_of, suffixes, alpha=None, magnitude=None):
    """A file's tensors, and the weights that follow from the LoRA and DoRA papers' formulas."""
    tensors = {}
    adapted = {}
    for name, weight in weights.items():
        down = torch.randn(3, *weight.shape[1:]) / 10
        up = torch.randn(len(weight), 3, *[1] * (weight.ndim - 2)) / 10
        stem = stem_of(name)
        tensors |= {f"{stem}.{suffixes[0]}": down, f"{stem}.{suffixes[1]}": up}
        new = weight.flatten(1) + (alpha or 3) / 3 * up.flatten(1) @ down.flatten(1)
        if alpha:
            tensors[f"{stem}.alpha"] = torch.tensor(alpha)
        if magnitude:
            lengths = torch.rand(len(weight)) + 0.5
            new = torch.nn.functional.normalize(new) * lengths[:, None]
            axes = [1] * (weight.ndim - 1) if magnitude == "dora_scale" else []
            tensors[f"{stem}.{magnitude}"] = lengths.view(-1, *axes)
        adapted[name] = new.view(weight.shape)
    return tensors, adapted


def saved(tensors, folder, name="lora.safetensors"):
    save_file(tensors, folder / name)
    return folder / name


def renamed(prefixes, flat=False):
    def stem_of(name):
        component, path = name.split(".", 1)
        path = re.sub(r"^encoder\.", "text_model.encoder.", path)
        stem = f"{prefixes.get(component, component)}.{path}"
        return stem.replace(".", "_") if flat else stem

    return stem_of


def kohyas(name):
    return f"lora_unet_{name.replace('.', '_')}"
