"""Windows, and one-sided calls on them."""

from __future__ import annotations

from . import _native
from ._arrays import Array, stream_handle
from ._channels import SymmetricBuffer
from ._groups import fails_group


class Window(SymmetricBuffer):
    """A symmetric buffer that peers can put into. Keep it until they have. Signals are counted for each peer."""

    def __init__(self, pair: object, nbytes: int, on_gpu: bool) -> None:
        """Use Communicator.window()."""
        super().__init__(pair, nbytes, on_gpu)
        self._window = _native.register_window(pair, self._owner, self.address, nbytes, on_gpu)

    @fails_group
    def put(self, x: Array, peer: int, *, offset: int = 0, stream: object = None) -> None:
        """Copies `x` into the peer's copy, from that byte on, and then signals."""
        _native.put(self._window, x, peer, offset, stream)

    @fails_group
    def signal(self, peer: int, *, stream: object = 0) -> None:
        """Signals with no data. On a GPU, name the stream unless it is CUDA's default one."""
        _native.signal_or_wait(self._window, False, peer, 0, stream_handle(stream))

    @fails_group
    def wait(self, peer: int, count: int = 1, *, stream: object = 0) -> None:
        """Waits for that many more signals of the peer, and so for its puts. On a GPU it is the stream that waits."""
        _native.signal_or_wait(self._window, True, peer, count, stream_handle(stream))
