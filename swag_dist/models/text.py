"""The Hugging Face model that a packed text was tokenised for, with a head on its mean token."""

import torch
from torch import Tensor, nn

from swag_dist.data.index import Spec
from swag_dist.errors import UsageError
from swag_dist.models.hub import HubModel

_SHORTEST_GROUP = 16  # tokens. Below that, another pass costs more than the padding does.


class TextModel(HubModel):
    """`HubModel._build` describes `lora_rank` and `layers`."""

    def __init__(
        self, spec: Spec, num_outputs: int, lora_rank: int = 8, layers: int | None = None
    ) -> None:
        super().__init__()
        if spec.text is None:
            raise UsageError(
                "The model `text` needs data that was packed with --text and --tokenizer."
            )
        self.encoder = self._build("AutoModel", spec.text, lora_rank, layers)
        width = self.encoder.config.hidden_size
        self.norm = nn.LayerNorm(width, elementwise_affine=False)
        self.head = nn.Linear(width, num_outputs)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """Texts go in groups whose lengths differ by at most a factor of two, each cut to its longest."""
        lengths = attention_mask.sum(1).cpu()
        groups = lengths.clamp_min(_SHORTEST_GROUP).log2().ceil()
        if hasattr(self, "reshard"):  # under FSDP2, all ranks must make as many passes
            groups = torch.zeros_like(groups)
        order, pooled = groups.argsort(stable=True), []
        for rows in order.split(groups.unique(return_counts=True)[1].tolist()):
            longest = int(lengths[rows].max())
            ids, mask = (
                own[rows.to(own.device), :longest].long() for own in (input_ids, attention_mask)
            )
            output = self.encoder.base_model(input_ids=ids, attention_mask=mask, return_dict=True)
            tokens = output.last_hidden_state
            pooled.append((tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))
        logits: Tensor = self.head(
            self.norm(torch.cat(pooled)[order.argsort().to(input_ids.device)])
        )
        return logits
