"""One reader's view of a stream: each event is decoded, checked and applied, or refused without a trace."""

from collections.abc import Iterable, Sequence
from typing import Any

from runbus.errors import ProtocolError
from runbus.protocol.decoding import UNREADABLE, decode_event, decode_typed, without_nulls
from runbus.protocol.encoding import ALWAYS_SHALLOW, encode
from runbus.protocol.events import Event, StateSnapshot, TextMessageContent, UnknownEvent
from runbus.protocol.messages import JsonObject
from runbus.protocol.ordering import Ordering
from runbus.protocol.patch import same
from runbus.protocol.snapshots import identified, snapshots_to_reach
from runbus.protocol.transcript import Encoded, Transcript


class Stream:
    """Starts from messages that `parse_input` accepts and a state, where None means `{}` as in a request.

    Values that go in or come out are shared and never changed. Treat them as read-only too.
    """

    __slots__ = ("_ordering", "_transcript")

    def __init__(self, messages: Iterable[JsonObject] = (), state: Any = None) -> None:
        self._ordering = Ordering()
        self._transcript = Transcript(messages, {} if state is None else state)

    def feed(self, data: Encoded) -> Event:
        """Takes one event whose chunks are already expanded. Raises ProtocolError, and then has changed nothing."""
        event = decode_event(data)
        if not isinstance(event, UnknownEvent):
            # The transcript refuses only patches, and those change nothing in the ordering.
            self._ordering.take(event)
            self._transcript.apply(event, data)
        return event

    def feed_all(self, batch: Sequence[Encoded]) -> tuple[int, ProtocolError | None]:
        """Feeds until the first refusal. Returns how many events were taken, and the refusal if there was one."""
        ordering, deltas = self._ordering, self._transcript.text_deltas
        for taken, data in enumerate(batch):
            try:
                event = decode_typed(data) if len(data) <= ALWAYS_SHALLOW else None
            except UNREADABLE:
                event = None
            # Nearly every event is a plain token of an open message, for which this is all that `feed` would do.
            if (
                type(event) is TextMessageContent
                and event.message_id in ordering.texts.open
                and event.subagent_run_id is None
                and event.metadata is None
            ):
                deltas[event.message_id].append(event.delta)
                continue
            try:
                self.feed(data)
            except ProtocolError as refusal:
                return taken, refusal
        return len(batch), None

    @property
    def messages(self) -> list[JsonObject]:
        """A new list each time, at a cost that follows the transcript's size."""
        return self._transcript.read()

    @property
    def state(self) -> Any:
        return self._transcript.state.read()

    @property
    def ended(self) -> bool:
        return self._ordering.phase in ("finished", "failed")

    @property
    def at_rest(self) -> bool:
        """Whether nothing but steps is open."""
        return self._ordering.at_rest

    def closers(self) -> list[Event]:
        """The events that would close all that is open. A subagent is closed by SUBAGENT_ERROR: it was cut short."""
        return self._ordering.closers()

    def open_steps(self) -> list[Event]:
        """The STEP_STARTED of each open step, oldest first."""
        return list(self._ordering.steps.values())

    def rollback(self, messages: list[JsonObject], state: Any) -> list[bytes]:
        """The events, not yet fed, that leave a reader with these messages and this state and with nothing open."""
        events = [encode(closer) for closer in self.closers()]
        held = self.messages
        if not same(held, messages):
            wanted = without_nulls(_snapshot(identified(messages)))["messages"]
            events += [encode(_snapshot(each)) for each in snapshots_to_reach(held, wanted)]
        state = {} if state is None else state
        if not same(self.state, state):
            events.append(encode(StateSnapshot(snapshot=state)))
        return events


def _snapshot(messages: list[JsonObject]) -> JsonObject:
    return {"type": "MESSAGES_SNAPSHOT", "messages": messages}
