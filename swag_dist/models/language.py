"""The Hugging Face causal language model that a packed text was tokenised for."""

from torch import Tensor

from swag_dist.data.index import Spec
from swag_dist.errors import UsageError
from swag_dist.models.hub import HubModel


class CausalModel(HubModel):
    """Without `lora_rank` and `layers` all its weights train, the embeddings too."""

    def __init__(self, spec: Spec, lora_rank: int = 0, layers: int | None = None) -> None:
        super().__init__()
        if spec.text is None or not spec.is_language:
            raise UsageError(
                "The model `language` needs text that was packed with --task language_model."
            )
        self.network = self._build("AutoModelForCausalLM", spec.text, lora_rank, layers)
        if not lora_rank and layers is None:
            self.network.requires_grad_(True)

    def forward(self, input_ids: Tensor) -> Tensor:
        """From (batch, tokens) to the next token's logits, (batch, tokens, vocabulary)."""
        logits: Tensor = self.network(input_ids=input_ids, use_cache=False).logits
        return logits
