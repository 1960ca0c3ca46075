"""What Ctrl-C means to the program."""

import signal


def program_may_carry_on() -> bool:
    """One with a handler of its own may, so only a second Ctrl-C costs it the communicator.

    The handler of asyncio.run(), which it installs only in place of Python's, cancels the main task.
    """
    handler = signal.getsignal(signal.SIGINT)
    module = getattr(getattr(handler, "func", handler), "__module__", None)
    return handler is not signal.default_int_handler and module != "asyncio.runners"
