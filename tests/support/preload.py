"""What the ranks' fork server imports once."""

import pytest  # noqa: F401
import torch._dynamo
import torch.distributed.fsdp  # noqa: F401

import swag_dist.library.calibration
import swag_dist.library.swag
import swag_dist.service.workers.job  # noqa: F401
