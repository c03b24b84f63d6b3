"""`k3train NAME ...` runs the script `launch/NAME.py`."""

import pkgutil
import runpy
import sys

from k3train import launch


def main() -> None:
    names = [module.name for module in pkgutil.iter_modules(launch.__path__)]
    name = sys.argv.pop(1) if len(sys.argv) > 1 else None
    if name not in names:
        print(f"usage: k3train {{{','.join(names)}}} [setting=value ...]\nEach command has a --help.")
        sys.exit(0 if name in ("-h", "--help") else 2)
    runpy.run_module(f"k3train.launch.{name}", run_name="__main__")


if __name__ == "__main__":
    main()
