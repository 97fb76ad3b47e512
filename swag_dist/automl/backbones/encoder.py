"""Pretrained image and text encoders. All load through transformers, which also wraps timm's."""

import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn

from swag_dist.automl.images.processors import picture_of
from swag_dist.automl.text.networks import load_under_adapters, mean_token
from swag_dist.automl.text.tokens import hub_failure
from swag_dist.core.posterior.layout import named_tensors
from swag_dist.core.posterior.shards import mesh_of
from swag_dist.core.store.documents import read_json, write_json
from swag_dist.core.store.location import Location
from swag_dist.core.store.tensors import read_tensors, write_tensors
from swag_dist.errors import QUANTISED, UsageError
from swag_dist.keys import tag
from swag_dist.training.data.schema.inputs import Backbone


@contextmanager
def _needing_extra(extra: str) -> Iterator[Any]:
    """Give transformers. It imports timm and torchvision only when a model needs them."""
    try:
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        yield transformers
    except ImportError:
        raise UsageError(
            f"A pretrained backbone needs the extra `{extra}`: pip install 'swag-dist[{extra}]'. "
            "Or give fit model.backbone=null, to train from scratch."
        ) from None


class Encoder(nn.Module):
    """A pretrained backbone, which maps a batch to its features (n, width).

    It is built from the stored config, without the hub.
    """

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        with _needing_extra(backbone.extra) as transformers:
            config = transformers.CONFIG_MAPPING[backbone.config["model_type"]].from_dict(
                backbone.config
            )
            self.network = transformers.AutoModel.from_config(
                config, trust_remote_code=False
            ).float()
        if not backbone.pools and hasattr(self.network, "pooler"):
            self.network.pooler = None
        self.backbone = backbone

    def load(self, folder: Location) -> None:
        load_under_adapters(self.network, read_tensors(folder, self.backbone.weights).__getitem__)

    def forward(self, x: Tensor | None = None, **tokens: Tensor) -> Tensor:
        """Return the batch's features (n, width).

        With `tokens`, `x` holds a table's other inputs, which come first in the features.
        """
        if not tokens:
            return _pooled(self.network, x, self.backbone.pooling)
        # Under FSDP2, all ranks must make as many passes.
        features = mean_token(
            self.network,
            **tokens,
            grouped=mesh_of(self.parameters()) is None,
            pooling=self.backbone.pooling,
        )
        return features if x is None else torch.cat([x, features], 1)


def _pooled(network: Any, images: Tensor | None, pooling: str) -> Tensor:
    output = network(pixel_values=images, return_dict=True)
    if (pooled := output.get("pooler_output")) is not None:
        return cast(Tensor, pooled.flatten(1))
    hidden: Tensor = output.last_hidden_state  # (n, channels, height, width) or (n, tokens, width)
    if hidden.ndim == 4:
        return hidden.mean((2, 3))
    return hidden[:, 0] if pooling == "first" else hidden.mean(1)


def _image_pooling(network: nn.Module) -> Literal["first", "mean"]:
    """The first token is a summary only in a model that has a class token."""
    names = [name.rpartition(".")[2] for name, _ in network.named_parameters()]
    return "first" if {"cls_token", "class_embedding"} & set(names) else "mean"


def _text_pooling(transformers: Any, name: str) -> Literal["first", "mean"]:
    """As a model of sentence-transformers declares it, and else the mean."""
    try:
        file = transformers.utils.cached_file(name, "1_Pooling/config.json")
    except OSError:
        return "mean"
    declared = json.loads(Path(file).read_text("utf-8")) if file else {}
    modes = [
        key.removeprefix("pooling_mode_")
        for key, is_on in declared.items()
        if key.startswith("pooling_mode_") and is_on
    ]
    mode = str(declared.get("pooling_mode") or "+".join(modes) or "mean")
    if mode in ("cls", "cls_token"):
        return "first"
    if mode in ("mean", "mean_tokens"):
        return "mean"
    raise UsageError(
        f"{name} pools its tokens by {mode}. A backbone can take the mean or the first."
    )


def _hub_name(name: str) -> str:
    """timm's own names, such as `resnet50`, have no owner."""
    if "/" in name or Path(name).is_dir():
        return name
    import timm

    try:
        known = timm.is_model(name) and timm.models.get_pretrained_cfg(name)
    except RuntimeError:  # a tag that timm lacks, which the hub may have
        return f"timm/{name}"
    return (known and known.hf_hub_id) or name


@torch.no_grad()
def _download(name: str, folder: Location, *, for_images: bool) -> Backbone:
    with _needing_extra("vision" if for_images else "text") as transformers, hub_failure(name):
        source = _hub_name(name) if for_images else name
        network, found = transformers.AutoModel.from_pretrained(
            source, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
        if getattr(network.config, "quantization_config", None):
            raise UsageError(f"{name} {QUANTISED}")
        if lacking := sorted(key for key in found["missing_keys"] if "pooler" not in key):
            raise UsageError(f"{name} has no weights for {lacking[0]}, so it can't be a backbone.")
        # A classifier's checkpoint has no weights for the pooler that its encoder is built with.
        pools, picture = for_images and not found["missing_keys"], None
        if for_images and hasattr(network, "vision_model"):  # CLIP and its kin
            tower = transformers.AutoModel.from_config(network.config.vision_config)
            getattr(tower, "vision_model", tower).load_state_dict(network.vision_model.state_dict())
            network = tower.eval()
        if not pools and hasattr(network, "pooler"):
            network.pooler = None
        if getattr(network.config, "mask_ratio", None):  # a masked autoencoder would hide patches
            network.config.mask_ratio = 0.0
        if for_images:
            if network.main_input_name != "pixel_values":
                raise UsageError(f"model.backbone is {name}, which doesn't take images.")
            picture, pooling = (
                picture_of(transformers, source, network.config),
                _image_pooling(network),
            )
            image = torch.linspace(-1, 1, 3 * picture.size**2).view(
                1, 3, picture.size, picture.size
            )
            encode = partial(_pooled, network, image, pooling)
        else:
            pooling = _text_pooling(transformers, name)
            encode = partial(mean_token, network, *torch.ones(2, 1, 4, dtype=torch.long))
        features = encode()
        if features.ndim != 2 or not torch.allclose(features, encode(), rtol=1e-3, atol=1e-3):
            raise UsageError(
                f"{name} doesn't give one steady vector for an input, so it can't be a backbone."
            )
    weights = write_tensors(
        folder, f"backbone-{uuid.uuid4().hex[:12]}.arrow", named_tensors(network)
    )
    config = json.loads(network.config.to_json_string(use_diff=False))
    config.pop("_name_or_path", None)
    return Backbone(
        name=name,
        config=config,
        weights=weights,
        width=features.shape[1],
        pools=pools,
        pooling=pooling,
        picture=picture,
    )


def fetch_backbone(name: str, folder: Location, *, for_images: bool) -> Backbone:
    """Download a backbone to `folder` on first use, so that no worker needs the hub."""
    files = sorted(Path(name).iterdir()) if Path(name).is_dir() else []
    versions = [Location.of(file).version() for file in files if file.is_file()]
    if not (
        record := folder / f"{tag(name, versions, for_images, list(Backbone.model_fields))}.json"
    ).exists():
        write_json(record, _download(name, folder, for_images=for_images).model_dump(mode="json"))
    return Backbone.model_validate(read_json(record))
