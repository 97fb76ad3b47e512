"""What a model is given."""

from torch import Tensor

# Tensors by name, with examples along the first dimension: the inputs, and the target `y` except
# when predicting.
Batch = dict[str, Tensor]
