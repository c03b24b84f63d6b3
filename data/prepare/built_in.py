"""The corpus that needs no download: the Python source that is installed."""

import os
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from pyarrow import fs

from k3train.data.prepare.inputs import File, Input


def installed_python(size: int) -> Input:
    """About `size` bytes of the Python source on this machine: the standard library, torch, then other packages."""
    library, packages = Path(sysconfig.get_path("stdlib")), Path(sysconfig.get_path("purelib"))
    torch = find_spec("torch")
    torch_folder = Path(torch.origin).parent if torch and torch.origin else packages / "torch"
    roots = {library: "stdlib", torch_folder: "torch", torch_folder.parent: "packages", packages: "packages"}
    skipped = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "torch", "__pycache__"}
    filesystem, files = fs.LocalFileSystem(), []
    for root, source in roots.items():
        for folder, folders, names in os.walk(root):
            folders[:] = sorted(set(folders) - skipped) if size > 0 else []
            for found in filesystem.get_file_info([f"{folder}/{x}" for x in sorted(names) if x.endswith(".py")]):
                if size > 0 and found.is_file and found.size:
                    name = source + found.path.removeprefix(str(root))
                    files.append(File(found.path, name, found.size, None, source=source))
                    size -= found.size
    return Input(filesystem, files)
