import os

import pytest
import torch
from hypothesis import settings

import tests.ops.interpreter  # noqa: F401

os.environ["WANDB_ERROR_REPORTING"] = "false"
torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    from tests.support import write_corpus

    return write_corpus(tmp_path_factory.mktemp("corpus") / "words.jsonl")
