"""From raw documents to the batch of any training step. docs/data.md is the manual."""

from k3train.data.batch import Batch
from k3train.data.cache import prepare_store
from k3train.data.curriculum import Curriculum
from k3train.data.held_out import held_out_batch, held_out_rows
from k3train.data.loader import Loader, Origin
from k3train.data.media.decoder import Decoder
from k3train.data.media.items import Item
from k3train.data.store import TokenStore
from k3train.data.supplies import Supply, shortages, supply

__all__ = [
    "Batch",
    "Curriculum",
    "Decoder",
    "Item",
    "Loader",
    "Origin",
    "Supply",
    "TokenStore",
    "held_out_batch",
    "held_out_rows",
    "prepare_store",
    "shortages",
    "supply",
]
