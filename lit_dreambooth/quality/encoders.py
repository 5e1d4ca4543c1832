"""The networks that scores are measured with. Each loads on first use."""

from collections.abc import Callable, Sequence
from functools import cached_property
from importlib.resources import files
from typing import Any, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from lit_dreambooth.errors import UserError
from lit_dreambooth.families.tokens import check_vocabulary
from lit_dreambooth.weights.source import ModelSource, read_weights

T = TypeVar("T")
AT_ONCE = 8
LPIPS = "lpips"
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
UNUSED_POOLER = "pooler."
"""transformers gives DINO's model a pooler, which its checkpoints do not have."""
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)


class Encoder:
    """An encoder is any DINO, CLIP or SigLIP checkpoint, by hub name or folder. Embeddings have length 1."""

    def __init__(self, name: str, device: torch.device | str = "cpu", key: str = "The encoder for scores") -> None:
        self.key = key
        self.name = name
        self.device = torch.device(device)
        self._model: Any = None
        self._tokenizer: Any = None
        self._known: dict[int, tuple[Image.Image, Tensor]] = {}
        """Embeddings are kept by `id(image)`, each with its image so that no other object gets that id."""
        self._prompts: dict[str, Tensor] = {}

    @cached_property
    def _source(self) -> ModelSource:
        return ModelSource(self.name, self.key)

    def _open(self, load: Callable[..., T], **options: Any) -> T:
        """Loads from the files that are here. transformers would take a failed download for an absent file."""
        try:
            return load(self._source.need("config.json").parent, **options)
        except UserError:
            raise
        except Exception as error:  # The tokenizers and safetensors libraries raise nothing narrower.
            reason = str(error).strip().partition("\n")[0]
            raise UserError(
                f"The encoder {self.name} cannot be loaded ({reason}). Name a whole DINO, CLIP or SigLIP checkpoint."
            ) from error

    def check(self, reads_text: bool = False) -> None:
        """Refuses a checkpoint of the wrong kind, and loads no weights."""
        from transformers import AutoConfig

        config = self._open(AutoConfig.from_pretrained)
        if reads_text and not hasattr(config, "text_config"):
            raise UserError(f"{self.name} reads no text. Set validation.text_image_encoder to a CLIP or SigLIP.")
        if not (hasattr(config, "vision_config") or hasattr(config, "patch_size")):
            raise UserError(f"{self.name} is no image encoder. Name a DINO, CLIP or SigLIP checkpoint.")
        if hasattr(config, "text_config"):
            self._source.tokenizer_files("")

    def load(self) -> Any:
        self.load_on_host()
        return self._model.to(self.device)

    def load_on_host(self) -> None:
        if self._model is None:
            # The class of this name at transformers' top level needs torchvision in older versions.
            from transformers.models.auto.image_processing_auto import AutoImageProcessor

            model = self._load_model()
            processor_files = [self._source.find(name) for name in PROCESSOR_FILES]
            if not any(processor_files):
                raise self._source.lacks(PROCESSOR_FILES[0])
            self._processor = self._open(AutoImageProcessor.from_pretrained)
            if hasattr(model, "text_model"):
                self._tokenizer = self._load_tokenizer(model.config.text_config.vocab_size)
            self._model = model

    def _load_model(self) -> Any:
        from transformers import AutoModel
        from transformers.utils import logging

        logging.disable_progress_bar()
        self._source.weight_files("")
        # By default transformers may fetch kernels from the hub, and run them.
        model, outcome = self._open(AutoModel.from_pretrained, output_loading_info=True, use_kernels=False)
        missing = sorted(name for name in outcome["missing_keys"] if not name.startswith(UNUSED_POOLER))
        if missing:
            raise self._source.lacks(f"{len(missing)} of its model's tensors, such as {missing[0]}")
        return model.float().eval()

    def _load_tokenizer(self, rows: int) -> Any:
        from transformers import AutoTokenizer

        self._source.tokenizer_files("")
        tokenizer = self._open(AutoTokenizer.from_pretrained)
        check_vocabulary(tokenizer, rows, f"The tokenizer of {self.name}")
        return tokenizer

    def forget(self, keep: Sequence[Image.Image] = ()) -> None:
        self._known = {id(image): self._known[id(image)] for image in keep if id(image) in self._known}

    def release(self, keep: Sequence[Image.Image] = ()) -> None:
        """Frees the device for training, and forgets all images but those to `keep`."""
        self.forget(keep)
        if self._model is not None:
            self._model.cpu()

    def _embed(self, images: Sequence[Image.Image]) -> Tensor:
        model = self.load()
        pixels = self._processor([image.convert("RGB") for image in images], return_tensors="pt").pixel_values
        if hasattr(model, "get_image_features"):
            features = model.get_image_features(pixel_values=pixels.to(self.device)).pooler_output
        else:  # The class token. DINO's checkpoints have no trained pooler.
            features = model(pixel_values=pixels.to(self.device)).last_hidden_state[:, 0]
        return nn.functional.normalize(features, dim=1)

    @torch.no_grad()
    def images(self, images: Sequence[Image.Image]) -> Tensor:
        """Several metrics look at the same images, so embeddings are kept until `release`."""
        new = [image for image in images if id(image) not in self._known]
        for start in range(0, len(new), AT_ONCE):
            some = new[start : start + AT_ONCE]
            for image, embedding in zip(some, self._embed(some).cpu(), strict=True):
                self._known[id(image)] = (image, embedding)
        return torch.stack([self._known[id(image)][1] for image in images])

    @torch.no_grad()
    def texts(self, prompts: Sequence[str]) -> Tensor:
        for prompt in prompts:
            if prompt not in self._prompts:
                model = self.load()
                length = model.config.text_config.max_position_embeddings  # SigLIP was trained on padded text alone.
                tokens = self._tokenizer(
                    prompt, padding="max_length", max_length=length, truncation=True, return_tensors="pt"
                )
                features = model.get_text_features(input_ids=tokens.input_ids.to(self.device)).pooler_output
                self._prompts[prompt] = nn.functional.normalize(features[0], dim=0).cpu()
        return torch.stack([self._prompts[prompt] for prompt in prompts])

    def distances(self, images: Sequence[Image.Image]) -> Tensor:
        """Returns 1 minus the cosine for each pair of images."""
        return torch.pdist(self.images(images)).square() / 2


class Lpips(Encoder):
    """This is LPIPS (Zhang et al., arXiv 1801.03924) on VGG-16.

    torchmetrics has its heads, but needs torchvision for VGG.
    """

    BACKBONE = "timm/vgg16.tv_in1k"
    STAGES = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))
    """These are the numbers of each stage's convolutions."""
    LARGEST_SIDE = 256

    def check(self, reads_text: bool = False) -> None:
        self._file("config.json")

    def _file(self, name: str) -> Any:
        return ModelSource(self.BACKBONE, "validation.diversity_encoder (LPIPS)").need(name)

    def load_on_host(self) -> None:
        if self._model is None:
            stored = read_weights(self._file("model.safetensors"))[0]
            with (files("torchmetrics.functional.image") / "lpips_models/vgg.pth").open("rb") as file:
                weights = torch.load(file, map_location="cpu", weights_only=True)
            weights |= {name: lazy.load() for name, lazy in stored.items() if name.startswith("features.")}
            self._model = nn.ParameterDict({name.replace(".", "_"): value for name, value in weights.items()})

    @torch.no_grad()
    def distances(self, images: Sequence[Image.Image]) -> Tensor:
        weights = self.load()
        zoom = min(1, self.LARGEST_SIDE / max(images[0].size))
        size = (round(zoom * images[0].width), round(zoom * images[0].height))
        pixels = torch.from_numpy(np.stack([np.array(image.convert("RGB").resize(size)) for image in images])) / 255
        pixels = (pixels - torch.tensor(_IMAGENET_MEAN)) / torch.tensor(_IMAGENET_STD)
        features = pixels.permute(0, 3, 1, 2).to(self.device)
        total = torch.zeros(())
        for stage, layers in enumerate(self.STAGES):
            if stage > 0:
                features = nn.functional.max_pool2d(features, 2)
            for layer in layers:
                kernel = weights[f"features_{layer}_weight"]
                bias = weights[f"features_{layer}_bias"]
                features = torch.conv2d(features, kernel, bias, padding=1).relu()
            # With the root of the head's weights inside, a squared distance is LPIPS's weighted sum.
            scaled = nn.functional.normalize(features, dim=1) * weights[f"lin{stage}_model_1_weight"].sqrt()
            total = total + torch.pdist(scaled.flatten(1)).square().cpu() / features[0, 0].numel()
        return total


def open_encoder(name: str, device: torch.device | str = "cpu") -> Encoder:
    kind = Lpips if name == LPIPS else Encoder
    return kind(name, device)
