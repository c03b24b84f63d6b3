"""Checks and times each op and the whole step beside the peer, on one GPU, and prints the ratios.

python -m benchmarks               everything
python -m benchmarks kda step      the cases whose names match one of these patterns
python -m benchmarks --ours        without the peer, which takes minutes to compile
python -m benchmarks --kernels     also list where each step's time goes
"""

import argparse
import re
from importlib.metadata import version

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.schedule import CASES, measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=[""])
    parser.add_argument("--ours", action="store_true")
    parser.add_argument("--kernels", action="store_true")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a GPU")
    names = [name for name in CASES if any(re.search(pattern, name) for pattern in args.patterns)]
    jobs = [(name, "ours") for name in names]
    jobs += [(peer, "peer") for peer in {CASES[name].peer or name for name in names} if not args.ours]
    results = measure(jobs, args.kernels)

    table = Table("Case", "Figure", "Peer", "k3train", "Peer / k3train", box=box.MARKDOWN)
    for name in names:
        peers = results.get((CASES[name].peer or name, "peer"), {})
        for figure, ours in results[name, "ours"].items():
            peer = peers.get(figure)
            table.add_row(
                name, figure, f"{peer:.4g}" if peer else "", f"{ours:.4g}", f"{peer / ours:.2f}" if peer else ""
            )
    Console(width=160, markup=False).print(table)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {version('triton')}")
    raise SystemExit(not all(results.values()))


if __name__ == "__main__":
    main()
