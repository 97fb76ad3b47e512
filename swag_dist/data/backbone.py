"""Pretrained image and text encoders. All load through transformers, which also wraps timm's."""

import json
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from swag_dist.data.kinds.tokens import QUANTISED, hub_failure
from swag_dist.data.spec import Backbone, Picture
from swag_dist.errors import UsageError
from swag_dist.keys import tag
from swag_dist.posterior.layout import named_tensors
from swag_dist.posterior.shards import mesh_of
from swag_dist.posterior.state import load_tensors
from swag_dist.store.documents import read_json, write_json
from swag_dist.store.location import Location
from swag_dist.store.tensors import read_tensors, write_tensors

_SHORTEST_GROUP = 16  # tokens. Below that, another pass costs more than the padding does.


def mean_token(
    network: Any, input_ids: Tensor, attention_mask: Tensor, *, grouped: bool = True
) -> Tensor:
    """(texts, width). Texts go in groups whose lengths differ by at most a factor of two."""

    def pooled(ids: Tensor, mask: Tensor) -> Tensor:
        output = network.base_model(input_ids=ids, attention_mask=mask, return_dict=True)
        total: Tensor = (output.last_hidden_state * mask[..., None]).sum(1)
        return total / mask.sum(1, keepdim=True)

    if torch.compiler.is_exporting():  # a graph's shapes can't depend on its values
        return pooled(input_ids, attention_mask)
    lengths = attention_mask.sum(1).cpu()
    groups = lengths.clamp_min(_SHORTEST_GROUP).log2().ceil() * grouped
    order, parts = groups.argsort(stable=True), []
    for rows in order.split(groups.unique(return_counts=True)[1].tolist()):
        longest = int(lengths[rows].max())
        parts.append(
            pooled(
                *(own[rows.to(own.device), :longest].long() for own in (input_ids, attention_mask))
            )
        )
    return torch.cat(parts)[order.argsort().to(input_ids.device)]


def load_under_adapters(network: nn.Module, read: Callable[[str], Tensor]) -> None:
    """Load pretrained weights, one at a time. peft has moved each adapted layer to its `base_layer`."""
    for name in (name for name in named_tensors(network) if ".lora_" not in name):
        load_tensors(network, {name: read(name.replace(".base_layer.", "."))})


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
    """From a batch to its features, (n, width). It is built from the stored config, without the hub."""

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
        """With `tokens`, `x` holds a table's other inputs, which come first in the features."""
        if not tokens:
            return _pooled(self.network, x)
        # Under FSDP2, all ranks must make as many passes.
        features = mean_token(self.network, **tokens, grouped=mesh_of(self.parameters()) is None)
        return features if x is None else torch.cat([x, features], 1)


def _pooled(network: Any, images: Tensor | None) -> Tensor:
    output = network(pixel_values=images, return_dict=True)
    pooled = output.get("pooler_output")
    features: Tensor = output.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)
    return features


def _picture(transformers: Any, name: str, config: Any) -> Picture:
    """How the model's makers prepare an image."""
    if own := getattr(config, "pretrained_cfg", None):  # timm's
        return Picture(
            size=own["input_size"][-1],
            center_crop=min(1, own["crop_pct"]),
            mean=own["mean"],
            std=own["std"],
        )
    own = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False).to_dict()
    size = resized = own["size"].get("shortest_edge") or own["size"]["height"]
    if own.get("do_center_crop"):
        size = own["crop_size"]["height"]
    share = min(1, own.get("crop_pct") or size / resized)
    mean, std = (
        (own["image_mean"], own["image_std"])
        if own.get("do_normalize", True)
        else ([0.0] * 3, [1.0] * 3)
    )
    return Picture(size=size, center_crop=share, mean=mean, std=std)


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
        if for_images:
            if network.main_input_name != "pixel_values":
                raise UsageError(f"model.backbone is {name}, which doesn't take images.")
            picture = _picture(transformers, source, network.config)
            features = _pooled(network, torch.zeros(1, 3, picture.size, picture.size))
        else:
            features = mean_token(network, *torch.ones(2, 1, 4, dtype=torch.long))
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
        picture=picture,
    )


def fetch_backbone(name: str, folder: Location, *, for_images: bool) -> Backbone:
    """Copy it to `folder` on first use, so that no worker needs the hub."""
    files = sorted(Path(name).iterdir()) if Path(name).is_dir() else []
    versions = [Location.of(own).version() for own in files if own.is_file()]
    if not (record := folder / f"{tag(name, versions, for_images)}.json").exists():
        write_json(record, _download(name, folder, for_images=for_images).model_dump(mode="json"))
    return Backbone.model_validate(read_json(record))
