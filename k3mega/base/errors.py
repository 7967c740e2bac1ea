"""The failures that the program reports with one message and no traceback of its own."""


class ReportedError(Exception):
    exit_code = 1


class UserError(ReportedError):
    """Its message names the setting or file, the cause and the fix."""

    exit_code = 2


class DivergedError(ReportedError):
    """Training has gone wrong in a way that starting it again would repeat."""

    exit_code = 3


class RankError(ReportedError):
    """The failure of a rank that k3mega started. Its message holds that rank's traceback."""


class HangError(RankError):
    """The watchdog ended a rank."""

    exit_code = 4


class PeerError(RankError):
    """Under a launcher, this rank stops only because another failed or cannot be reached."""

    exit_code = 5


def first_line(error: BaseException) -> str:
    """Of a library's error, to quote inside one of ours."""
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__
