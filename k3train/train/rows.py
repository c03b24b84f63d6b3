"""Tells torch's distributed checkpoint of any run of a tensor's rows. A DTensor can describe only even cuts."""

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType


class Rows(Tensor):
    """Has the whole tensor's shape and none of its values. The dunder methods are those of DTensor."""

    local: Tensor
    place: ChunkStorageMetadata

    @staticmethod
    def of(local: Tensor, first: int, rows: int) -> "Rows":
        """`local`, uncopied, as the rows from `first` on of a tensor that has this many."""
        whole = torch.empty((), dtype=local.dtype).expand(rows, *local.shape[1:]).as_subclass(Rows)
        offsets = torch.Size([first, *[0] * (local.ndim - 1)])
        whole.local, whole.place = local, ChunkStorageMetadata(offsets, local.shape)
        return whole

    def to_local(self) -> Tensor:
        return self.local

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        return [self.place] if len(self.local) else []

    def __create_write_items__(self, name: str, _: object) -> list[WriteItem]:
        data = TensorWriteData(self.place, TensorProperties(self.dtype), self.shape)
        return [
            WriteItem(MetadataIndex(name, chunk.offsets), WriteItemType.SHARD, tensor_data=data)
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, _: MetadataIndex) -> Tensor:
        return self.local
