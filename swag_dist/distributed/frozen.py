"""Frozen weights, such as the base under LoRA adapters, are written once and not at each save."""

import uuid
from collections.abc import Callable, Mapping
from typing import cast

from torch import Tensor, nn

from swag_dist.distributed.mesh import checksum
from swag_dist.posterior.shards import Place
from swag_dist.store.arrow import write_tensors
from swag_dist.store.location import Location
from swag_dist.store.tensors import TensorsRecord, files_in, own_part


def split_frozen(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return those that training changes, and the frozen parameters."""
    frozen: dict[str, Tensor] = {
        name: tensor
        for name, tensor in tensors.items()
        if isinstance(tensor, nn.Parameter) and not tensor.requires_grad
    }
    return {name: tensor for name, tensor in tensors.items() if name not in frozen}, frozen


class FrozenWriter:
    """Writes this rank's shard again only if its values have changed, or its file has gone."""

    def __init__(self, folder: Location, prefix: str) -> None:
        self._folder, self._prefix = folder, prefix
        self._record: TensorsRecord | None = None

    def adopt(self, record: TensorsRecord | None, place: Place) -> None:
        """Take over the file that an earlier job wrote for this shard."""
        files = files_in(record)
        self._record = files[place.shard].copy() if len(files) == place.shards else None
        if self._record:
            self._record.pop("more", None)

    def stage(
        self, frozen: Mapping[str, Tensor], place: Place, *, durable: bool = True
    ) -> Callable[[], TensorsRecord | None]:
        """Return the function that writes. Training may go on meanwhile, as they don't change."""
        part = own_part(frozen, place)

        def write() -> TensorsRecord | None:
            if not frozen:
                return None
            values, old = checksum(part.values(), start=repr(list(part))), self._record
            size = (self._folder / old["path"]).size() if old else None
            if old is None or (old.get("values"), old["bytes"]) != (values, size):
                path = f"{self._prefix}-share{place.shard}-{uuid.uuid4().hex[:8]}.arrow"
                written = write_tensors(self._folder, path, part, durable=durable)
                self._record = cast(TensorsRecord, {**written, "values": values})
            return self._record

        return write
