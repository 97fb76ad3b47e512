"""The Hugging Face models that packed text was tokenised for, with pretrained weights and LoRA adapters."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from swag_dist.automl.text.networks import load_under_adapters, mean_token
from swag_dist.automl.text.tokens import NEEDS_EXTRA, TextInput, Tokenised
from swag_dist.errors import QUANTISED, UsageError
from swag_dist.training.data.spec import Spec
from swag_dist.training.models.pretrained import SelfLoadingModel


@contextmanager
def _parameters_on_meta() -> Iterator[None]:
    """Unlike `torch.device("meta")`, it leaves buffers their values, which no checkpoint has."""

    def move(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return (
            parameter
            if parameter.is_meta
            else nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)
        )

    with register_module_parameter_registration_hook(move):
        yield


class HubModel(SelfLoadingModel):
    """A pretrained model from the Hugging Face hub.

    It is built from the stored config, so only training needs the hub, in `load_checkpoint`.
    """

    def _build(self, kind: str, text: TextInput, lora_rank: int, layers: int | None) -> Any:
        """Return a transformers model of the class `kind`, with its weights on the meta device.

        Args:
            lora_rank: the rank of the LoRA adapters on each linear layer. With 0, layers train whole.
            layers: how many of the last layers train or have adapters; None is all.
        """
        try:
            import peft
            import transformers
        except ImportError:
            raise UsageError(NEEDS_EXTRA) from None
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        logging.getLogger("accelerate.big_modeling").setLevel(logging.ERROR)  # of experts on disk
        self.checkpoint, self._auto_class = text.name, getattr(transformers, kind)
        if text.config.get("quantization_config"):
            raise UsageError(f"{text.name} {QUANTISED}")
        config = transformers.AutoConfig.for_model(**text.config)
        with _parameters_on_meta():
            network = self._auto_class.from_config(config, trust_remote_code=False).float()
        network.requires_grad_(False)
        trained = _last_layers(network, layers)
        if not lora_rank or not trained:
            for layer in trained.values():
                layer.requires_grad_(True)
            return network
        transposed = transformers.pytorch_utils.Conv1D
        linear = {
            f"{prefix}.{name}": module
            for prefix, layer in trained.items()
            for name, module in layer.named_modules()
            if isinstance(module, nn.Linear | transposed)
        }
        if not linear:
            raise UsageError(
                f"{text.name} has no linear layers to adapt. Set model.args.lora_rank=0."
            )
        adapters = peft.LoraConfig(
            r=lora_rank,
            lora_alpha=lora_rank,
            target_modules=list(linear),
            fan_in_fan_out=any(isinstance(layer, transposed) for layer in linear.values()),
        )
        peft.inject_adapter_in_model(adapters, network)
        for layer in map(network.get_submodule, linear):  # peft puts them where the base is
            layer.lora_A.to_empty(device="cpu")
            layer.lora_B.to_empty(device="cpu")
            layer.reset_lora_parameters("default", True)
        return network

    def load_checkpoint(self) -> None:
        """Load the pretrained weights. The hub's files are mapped in their own precision, so they take no memory.

        transformers joins a layer's experts into one tensor as it reads them. Those tensors go to
        temporary files, so that only one is in memory at a time.
        """
        from transformers.integrations import accelerate

        network = next(self.children())
        tensors = dict(network.named_parameters(remove_duplicate=False)) | dict(
            network.named_buffers()
        )
        experts = [
            name for name, tensor in tensors.items() if ".experts." in name and tensor.ndim == 3
        ]
        places = {
            name.rpartition(".")[0].removesuffix(".base_layer"): "cpu"
            for name in tensors
            if ".lora_" not in name
        }
        places |= {name.rpartition(".")[0]: "disk" for name in experts}
        with tempfile.TemporaryDirectory(prefix="swag-dist-experts-") as folder:
            pretrained = self._auto_class.from_pretrained(
                self.checkpoint,
                dtype="auto",
                trust_remote_code=False,
                device_map=places if experts else None,
                offload_folder=folder,
            )
            if getattr(pretrained.config, "quantization_config", None):
                raise UsageError(f"{self.checkpoint} {QUANTISED}")
            weights = pretrained.state_dict()

            def read(name: str) -> Any:
                if weights[name].is_meta:
                    return accelerate.load_offloaded_parameter(pretrained, name)
                return weights[name]

            load_under_adapters(network, read)


def _last_layers(network: nn.Module, count: int | None) -> dict[str, nn.Module]:
    """The layers are the entries of the model's longest module list, embeddings aside."""
    lists = {
        name: module
        for name, module in network.named_modules()
        if isinstance(module, nn.ModuleList)
    }
    prefix = max(
        lists, key=lambda name: sum(not isinstance(layer, nn.Embedding) for layer in lists[name])
    )
    layers = [(f"{prefix}.{index}", layer) for index, layer in enumerate(lists[prefix])]
    return dict(layers if count is None else layers[max(0, len(layers) - count) :])


class TextModel(HubModel):
    """An encoder with a head on its mean token. `HubModel._build` describes `lora_rank` and `layers`."""

    def __init__(
        self, spec: Spec, num_outputs: int, lora_rank: int = 8, layers: int | None = None
    ) -> None:
        super().__init__()
        text = Tokenised.expect(spec, "The model `text`").text
        self.encoder = self._build("AutoModel", text, lora_rank, layers)
        width = self.encoder.config.hidden_size
        self.norm = nn.LayerNorm(width, elementwise_affine=False)
        self.head = nn.Linear(width, num_outputs)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        # Under FSDP2, all ranks must make as many passes.
        pooled = mean_token(
            self.encoder, input_ids, attention_mask, grouped=not hasattr(self, "reshard")
        )
        logits: Tensor = self.head(self.norm(pooled))
        return logits


class CausalModel(HubModel):
    """A causal language model. Without `lora_rank` and `layers` all its weights train, the embeddings too."""

    def __init__(self, spec: Spec, lora_rank: int = 0, layers: int | None = None) -> None:
        super().__init__()
        if spec.vocabulary is None:
            raise UsageError(
                "The model `language` needs text that was packed with --task language_model."
            )
        text = Tokenised.expect(spec, "The model `language`").text
        self.network = self._build("AutoModelForCausalLM", text, lora_rank, layers)
        if not lora_rank and layers is None:
            self.network.requires_grad_(True)

    def forward(self, input_ids: Tensor) -> Tensor:
        """From (batch, tokens) to the next token's logits, (batch, tokens, vocabulary)."""
        logits: Tensor = self.network(input_ids=input_ids, use_cache=False).logits
        return logits
