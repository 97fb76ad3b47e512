"""What the ranks' fork server imports once."""

import pytest  # noqa: F401
import torch._dynamo  # noqa: F401  (optimisers and DDP import it on first use)

import swag_dist.library.swag
import swag_dist.worker.job  # noqa: F401
