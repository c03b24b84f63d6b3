"""What every script in `launch/` shares: `--help`, guarded output, and one plain message for a user's mistake."""

import errno
import io
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from k3train.errors import UserError


class Screen(io.FileIO):
    """An output whose loss, to a closed pipe or a full disk, must not end a command before it has saved its work."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self.failure = error
            return len(data)


def run(main: Callable[[list[str]], None], usage: str | None) -> None:
    """Call `main` with the command's `setting=value` arguments."""
    arguments = sys.argv[1:]
    screen, _ = _guard("stdout"), _guard("stderr")
    try:
        if {"-h", "--help"} & set(arguments):
            print(usage)
        else:
            main(arguments)
        if screen.failure and screen.failure.errno not in (errno.EPIPE, errno.EIO):  # a reader or a terminal may leave
            raise screen.failure
    except KeyboardInterrupt:
        sys.exit(130)
    except (UserError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        message = str(error) if isinstance(error, UserError) else f"{error}. Free some space, and run the same again."
        if int(os.environ.get("LOCAL_RANK", 0)):
            time.sleep(10)  # if the first rank met the same error, it speaks for all and torchrun ends this one
        if report := os.environ.get("TORCHELASTIC_ERROR_FILE"):  # torchrun closes its own output with this
            details = {"message": message, "extraInfo": {"timestamp": int(time.time())}}
            Path(report).write_text(json.dumps({"message": details}))
        sys.exit(f"error: {message}")


def _guard(name: str) -> Screen:
    """Puts a `Screen` under a standard stream. A character that the locale lacks is no error there either."""
    stream = getattr(sys, name)
    screen = Screen(stream.fileno(), "w", closefd=False)
    text = io.TextIOWrapper(io.BufferedWriter(screen), stream.encoding, "backslashreplace", line_buffering=True)
    setattr(sys, name, text)
    return screen
