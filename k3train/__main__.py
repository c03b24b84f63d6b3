"""`k3train NAME ...` runs the script `launch/NAME.py`."""

import pkgutil
import re
import runpy
import sys
from importlib import import_module

from k3train import launch

COMMANDS = [module.name for module in pkgutil.iter_modules(launch.__path__)]
HELP = {"-h", "--help"}


def main() -> None:
    name = sys.argv.pop(1) if len(sys.argv) > 1 else "--help"
    if name == "--version":
        from importlib.metadata import version

        print("k3train", version("k3train"))
    elif name in HELP:
        print(overview())
    elif name not in COMMANDS:
        sys.exit(f"error: '{name}' is not a command: begin with one of {', '.join(COMMANDS)}.")
    elif HELP & set(sys.argv):
        print(usage(name))
    else:
        runpy.run_module(f"k3train.launch.{name}", run_name="__main__")


def usage(name: str) -> str:
    """The script's own help, with its examples as an installed copy runs them."""
    text = str(import_module(f"k3train.launch.{name}").__doc__)
    text = re.sub(r"python launch/(\w+)\.py", r"k3train \1", text)
    return re.sub(r"(torchrun .*)launch/(\w+)\.py", r"\1-m k3train \2", text)


def overview() -> str:
    commands = "\n".join(f"{name:10}{usage(name).splitlines()[0]}" for name in COMMANDS)
    return f"""usage: k3train COMMAND [setting=value ...]

    k3train pretrain recipe=k3_small
    torchrun --nproc-per-node 2 -m k3train pretrain recipe=k3_small

{commands}

Each command has a --help. The manual is docs/ in k3train's repository: begin with docs/walkthrough.md."""


if __name__ == "__main__":
    main()
