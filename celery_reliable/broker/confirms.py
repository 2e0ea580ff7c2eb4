"""RabbitMQ's confirms. py-amqp's own wait for each message, which is a write to disk for each."""

from collections.abc import Callable, Mapping
from typing import Any

from amqp.exceptions import ChannelError

#: It waits once so much is unconfirmed, so that a slow disk answers within the timeout.
_MOST_MESSAGES, _MOST_BYTES = 100, 2**18


class Confirms:
    """Of one channel, which numbers its messages. So nothing else may publish on it."""

    is_on = False

    def __init__(self, channel: Any, timeout: float) -> None:
        self.channel, self.timeout = channel, timeout
        #: By the number that the channel gives each: the caller's index, and its size.
        self.awaited: dict[int, tuple[int, int]] = {}
        self.refused: list[int] = []
        channel.events["basic_ack"].add(self._settle)
        channel.events["basic_nack"].add(self._refuse)
        # After an error, py-amqp opens the channel anew, and it is then an ordinary one.
        channel.on_open = lambda _: setattr(self, "is_on", False)

    def publish(self, sends: Mapping[int, tuple[int, Callable[[], object]]]) -> list[int]:
        """Each is a message's size, and what sends it. Returns the indexes of the refused ones.

        If this raises, any of them may have arrived.
        """
        if not self.is_on:
            self.channel.confirm_select()
            self.is_on, self.last_tag = True, 0
        self.awaited, self.refused = {}, []
        for index, (size, send) in sends.items():
            self.last_tag += 1
            self.awaited[self.last_tag] = index, size
            send()
            unconfirmed = sum(size for _, size in self.awaited.values())
            if len(self.awaited) >= _MOST_MESSAGES or unconfirmed >= _MOST_BYTES:
                self._wait()
        self._wait()
        return self.refused

    def _wait(self) -> None:
        while self.awaited:
            if not self.is_on:  # py-amqp may drop an error that comes while it is publishing
                raise ChannelError("the broker closed the channel")
            self.channel.connection.drain_events(timeout=self.timeout)

    def _settle(self, tag: int, and_earlier: bool) -> list[int]:
        tags = [each for each in self.awaited if each == tag or (and_earlier and each < tag)]
        return [self.awaited.pop(each)[0] for each in tags]

    def _refuse(self, tag: int, and_earlier: bool) -> None:
        self.refused += self._settle(tag, and_earlier)
