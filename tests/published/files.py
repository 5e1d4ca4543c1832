"""Other people's files, made from the pipelines of published layout, and the hub that serves those."""

import os
import shutil

import torch
from safetensors.torch import load_file, save_file

from lit_dreambooth.export import single_file
from lit_dreambooth.storage import tensorfile
from lit_dreambooth.weights import original_names
from lit_dreambooth.weights.components import checked_weights, stored_name
from lit_dreambooth.weights.opening import open_family
from tests.running import ROOT

SHARED = ROOT.parent / "shared/published"


def use_hub(endpoint, cache, set_attribute=setattr):
    """Points this process at a hub and a cache. huggingface_hub reads its variables when it is imported."""
    from huggingface_hub import constants

    set_attribute(constants, "ENDPOINT", endpoint)
    set_attribute(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    set_attribute(constants, "HF_HUB_CACHE", str(cache))
    set_attribute(constants, "HF_HUB_OFFLINE", False)


def save(tensors, path):
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)
    return str(path)


def joined_shards(folder):
    return {name: value for file in sorted(folder.glob("*.safetensors")) for name, value in load_file(file).items()}


def write_single_files(base, folder):
    """Returns the `model` keys for the files that ComfyUI's users have of this pipeline.

    The names in the main file come from our export. Other tests hold those against diffusers' reader and ComfyUI's
    list of keys.
    """
    folder.mkdir(parents=True)
    family = open_family(str(base))
    with (folder / "model.safetensors").open("wb") as file:
        tensorfile.write(file, single_file.tensors(family, {}, torch.float32))
    keys = {"base": str(folder / "model.safetensors")}
    if family.denoiser == "unet":
        return keys
    t5 = joined_shards(base / family.t5)
    t5["encoder.embed_tokens.weight"] = t5["shared.weight"].clone()
    clip_l = joined_shards(base / "text_encoder")
    clip_l.pop("text_projection.weight", None)
    keys["text_encoders"] = [save(t5, folder / "t5xxl.safetensors"), save(clip_l, folder / "clip_l.safetensors")]
    if family.title.startswith("SD 3"):
        keys["text_encoders"].insert(0, save(joined_shards(base / "text_encoder_2"), folder / "clip_g.safetensors"))
    else:
        vae = original_names.to_original(original_names.VAE, family.configs["vae"], checked_weights(family, "vae"))
        vae = original_names.under(original_names.VAE, vae)
        keys["vae"] = save({name: lazy.load() for name, lazy in vae.items()}, folder / "ae.safetensors")
    return keys


def tensors_of(family):
    """Every tensor that the family's models would be filled with."""
    return {
        f"{component}.{stored_name(component, name)}": lazy.load()
        for component in family.models
        for name, lazy in checked_weights(family, component).items()
    }


def assert_same_tensors(family, other):
    ours, theirs = tensors_of(family), tensors_of(other)
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if not ours[name].float().equal(theirs[name].float())] == []


def linked_copy(folder, to):
    """A copy that takes no room. Replace a file in it, and never write into one."""
    return shutil.copytree(folder, to, copy_function=os.symlink)
