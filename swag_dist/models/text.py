"""The Hugging Face model that a packed text was tokenised for, with a head on its mean token."""

from typing import Any

import torch
from torch import Tensor, nn

from swag_dist.data.index import Spec
from swag_dist.errors import UsageError

_SHORTEST_GROUP = 16  # tokens. Below that, another pass costs more than the padding does.


class TextModel(nn.Module):
    """It is built from the stored config, so only training needs the hub, in `load_checkpoint`.

    Args:
        lora_rank: the rank of the LoRA adapters on each linear layer. With 0, layers train whole.
        layers: how many of the last layers train or have adapters; by default all.
    """

    def __init__(
        self, spec: Spec, num_outputs: int, lora_rank: int = 8, layers: int | None = None
    ) -> None:
        super().__init__()
        if spec.text is None:
            raise UsageError(
                "The model `text` needs data that was packed with --text and --tokenizer."
            )
        try:
            import peft
            import transformers
        except ImportError:
            raise UsageError(
                "Text needs transformers and peft: install the extra `text`."
            ) from None
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.checkpoint = spec.text.name
        config = transformers.AutoConfig.for_model(**spec.text.config)
        self.encoder: Any = transformers.AutoModel.from_config(
            config, trust_remote_code=False
        ).float()
        self.encoder.requires_grad_(False)
        trained = _last_layers(self.encoder, layers)
        if lora_rank and trained:
            kinds = (nn.Linear, transformers.pytorch_utils.Conv1D)
            names = [
                f"{prefix}.{name}"
                for prefix, layer in trained.items()
                for name, module in layer.named_modules()
                if isinstance(module, kinds)
            ]
            adapters = peft.LoraConfig(r=lora_rank, lora_alpha=lora_rank, target_modules=names)
            peft.inject_adapter_in_model(adapters, self.encoder)
        else:
            for layer in trained.values():
                layer.requires_grad_(True)
        self.norm = nn.LayerNorm(config.hidden_size, elementwise_affine=False)
        self.head = nn.Linear(config.hidden_size, num_outputs)

    def load_checkpoint(self) -> None:
        import transformers

        pretrained = transformers.AutoModel.from_pretrained(
            self.checkpoint, trust_remote_code=False
        )
        weights = pretrained.state_dict()
        self.encoder.load_state_dict(
            {
                name: own if ".lora_" in name else weights[name.replace(".base_layer.", ".")]
                for name, own in self.encoder.state_dict().items()
            }
        )

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """Texts go in groups whose lengths differ by at most a factor of two, each cut to its longest."""
        lengths = attention_mask.sum(1).cpu()
        groups = lengths.clamp_min(_SHORTEST_GROUP).log2().ceil()
        order, pooled = groups.argsort(stable=True), []
        for rows in order.split(groups.unique(return_counts=True)[1].tolist()):
            longest = int(lengths[rows].max())
            ids, mask = (
                own[rows.to(own.device), :longest].long() for own in (input_ids, attention_mask)
            )
            tokens = self.encoder(input_ids=ids, attention_mask=mask).last_hidden_state
            pooled.append((tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))
        logits: Tensor = self.head(
            self.norm(torch.cat(pooled)[order.argsort().to(input_ids.device)])
        )
        return logits


def _last_layers(encoder: nn.Module, count: int | None) -> dict[str, nn.Module]:
    """The layers are the entries of the model's longest module list."""
    lists = {name: own for name, own in encoder.named_modules() if isinstance(own, nn.ModuleList)}
    prefix = max(lists, key=lambda name: len(lists[name]))
    layers = [(f"{prefix}.{index}", layer) for index, layer in enumerate(lists[prefix])]
    return dict(layers if count is None else layers[max(0, len(layers) - count) :])
