"""The same job in datatrove, in one process: read, Gopher filters, MinHash deduplication, tokenise.

It runs in datatrove's own environment: python -P data_peer.py CORPUS.parquet TOKENIZER.json FOLDER
The filters' verdicts are computed and ignored. They reject most long documents, which would spare the later steps.
"""

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from datatrove.data import Document
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.dedup import minhash
from datatrove.pipeline.filters import GopherQualityFilter, GopherRepetitionFilter
from datatrove.pipeline.readers import ParquetReader
from datatrove.pipeline.tokens import DocumentTokenizer
from loguru import logger


def judged(documents: Iterable[Document], rank: int = 0, world_size: int = 1) -> Iterator[Document]:
    filters = (GopherRepetitionFilter(), GopherQualityFilter())
    for document in documents:
        all(step.filter(document) is True for step in filters)  # as in a pipeline, the first refusal ends it
        yield document


def main(corpus: Path, tokenizer: str, folder: str) -> None:
    reader = ParquetReader(str(corpus.parent), glob_pattern=corpus.name)
    writer = DocumentTokenizer(f"{folder}/tokens", tokenizer, eos_token="<|endoftext|>", shuffle_documents=False)
    stages = [
        ([reader, judged, minhash.MinhashDedupSignature(f"{folder}/signatures")], 1),
        ([minhash.MinhashDedupBuckets(f"{folder}/signatures", f"{folder}/buckets")], minhash.MinhashConfig.num_buckets),
        ([minhash.MinhashDedupCluster(f"{folder}/buckets", f"{folder}/remove")], 1),
        ([reader, minhash.MinhashDedupFilter(f"{folder}/remove"), writer], 1),
    ]
    logger.disable("datatrove")
    for number, (pipeline, tasks) in enumerate(stages):
        LocalPipelineExecutor(pipeline, tasks=tasks, workers=1, logging_dir=f"{folder}/logs/{number}").run()


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
