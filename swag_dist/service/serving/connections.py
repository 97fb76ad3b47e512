"""Closes the connections of clients that stall, for which uvicorn would wait for ever."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

STALL_SECONDS = 20.0  # for a request's headers to arrive, and for an answer to be taken any further


class ImpatientProtocol(HttpToolsProtocol):
    """An HTTP connection that is closed if its client stalls.

    It looks at its connection at intervals. The ingress limits the time of a body itself.
    """

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._look_again(self._state())

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _state(self) -> tuple[object, int] | None:
        """What must change while it is the client's turn. None while it is ours."""
        unsent = self.transport.get_write_buffer_size()
        is_working = self.cycle is not None and not self.cycle.response_complete
        return None if is_working and not unsent else (self.cycle, unsent)

    def _look_again(self, before: tuple[object, int] | None) -> None:
        self._timer: asyncio.TimerHandle = self.loop.call_later(STALL_SECONDS, self._look, before)

    def _look(self, before: tuple[object, int] | None) -> None:
        if (now := self._state()) is not None and now == before:
            self.transport.abort()
        else:
            self._look_again(now)
