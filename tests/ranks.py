"""Runs a function on several ranks, as torchrun would. They fork from a server that has imported everything once."""

import multiprocessing
import os
import pickle
import socket
import tempfile
from contextlib import contextmanager
from multiprocessing.connection import wait
from pathlib import Path

import torch

import tests.ops.interpreter  # noqa: F401

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "k3train.train.loop",
        "torch.distributed.checkpoint",
        "torch.distributed.fsdp",
        "torch.distributed.pipelining",
        "torch._dynamo",
        "pytest",
    ]
)

SHARING_A_GPU = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def launched(count, function, *args):
    """Yields the processes and the files of their results. Any that outlive the block are killed."""
    with tempfile.TemporaryDirectory() as folder:
        shared = os.environ | {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        files = [Path(folder, str(rank)) for rank in range(count)]
        ranks = [
            CONTEXT.Process(target=_rank, args=(shared | {"RANK": str(rank)}, file, function, args))
            for rank, file in enumerate(files)
        ]
        for rank in ranks:
            rank.start()
        try:
            yield ranks, files
        finally:
            for rank in ranks:
                rank.kill()
                rank.join()


def on_ranks(count, function, *args, timeout=300):
    """Each rank's result. The first failure ends the others."""
    with launched(count, function, *args) as (ranks, files):
        while running := [rank.sentinel for rank in ranks if rank.exitcode is None]:
            assert not any(rank.exitcode for rank in ranks), "a rank failed"
            assert wait(running, timeout), "the ranks hang"
        assert not any(rank.exitcode for rank in ranks), "a rank failed"
        return [pickle.loads(file.read_bytes()) for file in files]


def _rank(environment, file, function, args):
    os.environ.update(environment | SHARING_A_GPU | {"NCCL_HOSTID": environment["RANK"]})
    torch.set_num_threads(1)
    file.write_bytes(pickle.dumps(function(*args)))
