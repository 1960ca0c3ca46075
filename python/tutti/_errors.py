"""An exception for each tutti_status that a program may want to tell from the rest."""

import re


class Error(RuntimeError):
    """A call failed, and the message says why."""


class ArgumentError(Error, ValueError):
    """A bad argument. The communicator stays usable."""


class UsageError(Error):
    """A call out of place, or a bad setting."""


class PeerError(Error):
    """Another rank failed or is gone."""


class PeerTimeoutError(PeerError, TimeoutError):
    """Another rank did not arrive in time."""


class MismatchError(Error):
    """The ranks made different calls."""


class AbortedError(Error):
    """The communicator was aborted or revoked."""


class UnsupportedError(Error):
    """This build or this machine cannot do it."""


_BY_STATUS: dict[int, type[Error]] = {
    4: ArgumentError,
    5: UsageError,
    6: PeerError,
    8: PeerTimeoutError,
    9: MismatchError,
    10: AbortedError,
    11: UnsupportedError,
}


_STATUS_OF: dict[type[BaseException], int] = {kind: status for status, kind in _BY_STATUS.items()}

# The library's names for calls and their parameters, and this module's.
_TERMS = (
    (r"^tutti_comm_create_from_env\b", "from_env"),
    (r"^tutti_comm_create\b", "Communicator"),
    (r"^tutti_(symmetric|channels|group)_[a-z]+", r"\1"),
    (r"^tutti_(comm_)?(?=[a-z_]+:)", ""),
    (r"^(\w+): send \(\w+\) and recv \(\w+\)", r"\1: x and out"),
    (r"^(\w+): (send|buffer) is\b", r"\1: x is"),
    (r"^(\w+): recv is\b", r"\1: out is"),
    (r"^symmetric: bytes\b", "symmetric: nbytes"),
    (r"\bsend_(counts|offsets)\[", r"\1["),
    (r"\brecv_(counts|offsets)\[", r"out_\1["),
)


def exception_of(status: int, message: str) -> Error:
    for pattern, term in _TERMS:
        message = re.sub(pattern, term, message)
    return _BY_STATUS.get(status, Error)(message)


def cause_of(exception: BaseException) -> tuple[int, bytes]:
    """A status and a message for the library. Python's own exceptions, such as TypeError, count as bad arguments."""
    message = str(exception) or type(exception).__name__
    return _STATUS_OF.get(type(exception), _STATUS_OF[ArgumentError]), message.encode(errors="replace")


# Tracebacks then show the public names.
for _class in (Error, *_BY_STATUS.values()):
    _class.__module__ = "tutti"
