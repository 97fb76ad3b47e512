"""The config's section `model`."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from swag_dist.training.config.sections.base import Fraction, Section


class ModelConfig(Section):
    """The network. `model: NAME` is short for `model.name`."""

    name: str = "mlp"
    """`mlp`, `cnn`, `convnet`, `tablenet`, `tabular`, `head`, `text`, `language`, `unet`, `vgg16`, `preresnet164`,
    `wideresnet28x10`, `resnet152`, or your own as `module:factory`."""
    args: dict[str, Any] = {}
    """Keyword arguments for the factory. `mlp` takes `hidden`, `cnn` `channels` and `hidden`,
    `tablenet` and `tabular` `hidden` and `bins`, `text` and `language` `lora_rank` and `layers`, `convnet` and `unet`
    `channels`, and `wideresnet28x10` `as_paper`."""
    backbone: Annotated[str, Field(min_length=1)] | None = None
    """A [pretrained encoder](../guides/pretrained.md) whose features the model takes: a timm or Hugging Face
    name, a folder, or `auto` for the one that `fit` uses."""
    tune: Literal["head", "adapters", "all"] = "head"
    """What trains with a backbone: the `head` alone, LoRA `adapters` too, or `all` weights."""
    weights: str | None = None
    """Pretrained weights to start from, for fine-tuning: a file, a folder of safetensors, or a run,
    whose mean is then taken."""
    reinitialize: list[str] = []
    """Patterns of the layers that don't take pretrained weights, such as a head with other
    classes."""
    dropout: Fraction | None = None
    """Sets the rate of every dropout layer. By default they stay as they were built."""

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value
