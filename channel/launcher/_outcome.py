"""How a launch ends."""

import enum


class ExitCode(enum.IntEnum):
    SUCCESS = 0
    RANK_FAILED = 1
    BAD_ARGUMENTS = 2
    OS_ERROR_OR_INTERRUPT = 3
    LAUNCH_FAILED = 4


class JobError(Exception):
    """The job failed or could not start. The message is the launcher's last line."""

    def __init__(self, code: ExitCode, message: str) -> None:
        super().__init__(message)
        self.code = code
