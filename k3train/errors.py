"""The one exception that commands report without a traceback."""


class UserError(ValueError):
    """A mistake in settings or input files. The message names the cause and the fix."""
