"""What every script in `launch/` shares: `--help`, and one plain message for a user's mistake."""

import errno
import io
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

from k3train.errors import UserError


def run(main: Callable[[list[str]], None], usage: str | None) -> None:
    """Call `main` with the command's `setting=value` arguments."""
    arguments = sys.argv[1:]
    if {"-h", "--help"} & set(arguments):
        print(usage)
        return
    if isinstance(sys.stdout, io.TextIOWrapper):  # as on stderr, a name that the locale lacks is no error
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        main(arguments)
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
