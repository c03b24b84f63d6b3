"""The one exception that commands report without a traceback, and the checks that settings use to raise it."""


class UserError(ValueError):
    """A mistake in settings or input files. The message names the cause and the fix."""


def require(holds: object, message: str) -> None:
    if not holds:
        raise UserError(message)


def require_at_least(least: float, section: str, config: object, *names: str) -> None:
    for name in names:
        value = getattr(config, name)
        require(value >= least, f"{section}.{name}={value} is too small: use {least} or more.")


def require_within(setting: str, value: float | None, least: float, most: float) -> None:
    """None is a setting that is left unset."""
    require(value is None or least <= value <= most, f"{setting}={value} is out of range: use {least:,} to {most:,}.")


def require_choice(setting: str, value: object, *choices: str) -> None:
    require(value in choices, f"{setting}={value} is not known: use one of {', '.join(choices)}.")
