"""A connection to NATS that comes back for ever, with its subscriptions."""

import asyncio
import itertools
import random
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TypeVar
from urllib.parse import urlsplit

import nats.errors
import structlog

from runbus.broker.message import NO_RESPONDERS, Message
from runbus.broker.settings import NatsSettings
from runbus.broker.wire import Wire
from runbus.errors import ConfigError, ServiceError
from runbus.runtime.backoff import Backoff
from runbus.runtime.logs import log
from runbus.runtime.metrics import BROKER_CONNECTED, RETRIES

T = TypeVar("T")
Handler = Callable[[Message], None]

_RECONNECT = Backoff(first=0.05, cap=1.0)
_REFUSED = Backoff(first=5.0, cap=60.0)
_RETRY = Backoff(first=0.025, cap=1.0)
_TIMEOUT_STEP = 0.1  # one timer serves all requests, since a timer for each costs as much as sending it
_HEADROOM = 4096  # for our headers, and those that the broker adds when it republishes


class Unavailable(ServiceError):
    """The broker, or the service that was asked, did not answer. What was asked may or may not have happened."""

    def __init__(self, message: str | None = None) -> None:
        super().__init__(message, code="UNAVAILABLE", retry_after_seconds=1)


class Outage:
    """Paces the tries of one operation, for `patience` seconds."""

    def __init__(self, service: str, patience: float) -> None:
        self._service, self._give_up_at, self._failures = service, time.monotonic() + patience, 0

    async def bear(self, error: Unavailable) -> None:
        if time.monotonic() >= self._give_up_at:
            raise error
        self._failures += 1
        RETRIES.labels(self._service, "broker").inc()
        await asyncio.sleep(_RETRY.delay(self._failures))


class Connection:
    def __init__(self, settings: NatsSettings, service: str, *, quiet: bool = False) -> None:
        """A `quiet` one leaves logs and metrics to the process's main connection, or to the program around it."""
        self.settings, self.service = settings, service
        self.loop = asyncio.get_running_loop()
        """Kept at hand, since Python 3.11 makes a system call each time that it is asked for the running loop."""
        self.id = secrets.token_hex(6)
        self.max_body = 1024 * 1024 - _HEADROOM
        self.is_clustered = True
        self.connected = asyncio.Event()
        self.on_reconnect: list[Callable[[], None]] = []
        self.failure: ServiceError | ConfigError = Unavailable("The broker cannot be reached.")
        """Why there is no connection."""
        self._log = structlog.wrap_logger(structlog.ReturnLogger()) if quiet else log
        if not quiet:
            BROKER_CONNECTED.labels(service).set_function(lambda: self._wire is not None)
            RETRIES.labels(service, "broker")
        self._wire: Wire | None = None
        self._numbers = itertools.count(1)
        self._handlers: dict[int, Handler] = {}
        self._subscriptions: dict[int, tuple[str, str]] = {}
        self._expected: dict[str, Handler] = {}
        self._answers: dict[str, tuple[asyncio.Future[Message], float]] = {}
        self._is_timing = False
        self._inbox = f"_INBOX.{service}.{self.id}"
        self.subscribe(f"{self._inbox}.*", self._on_inbox)

    @asynccontextmanager
    async def kept_open(self) -> AsyncIterator[None]:
        """Keep trying to be connected during the block. Wait for `connected` before relying on it."""
        keeper = asyncio.create_task(self._keep())
        try:
            yield
        finally:
            try:
                if self._wire:  # in a task, because nats-py's flush can swallow a cancellation
                    await asyncio.wait([asyncio.create_task(self._wire.finish_writing())])
            finally:
                while keeper.cancel():  # and so can its connect
                    await asyncio.wait([keeper], timeout=0.1)

    def publish(self, subject: str, data: bytes = b"", reply: str = "", headers: bytes = b"") -> None:
        """Send at most once: with no connection, the message is dropped."""
        if wire := self._wire:
            if len(data) + len(headers) > self.max_body + _HEADROOM:  # the broker would drop the connection for it
                raise ServiceError(f"A message for {subject} is larger than the broker's max_payload.")
            wire.send_message(subject, data, reply, headers)

    def before_write(self, last_call: Callable[[], None]) -> None:
        """Have `last_call` publish what it has gathered in this turn of the loop, in the same write as all else."""
        self._wire.before_write(last_call) if self._wire else self.loop.call_soon(last_call)

    def request(
        self, subject: str, data: bytes = b"", headers: bytes = b"", timeout: float = 2.0
    ) -> asyncio.Future[Message]:
        """Send now; the future gives the first answer or raises `Unavailable`."""
        future: asyncio.Future[Message] = self.loop.create_future()
        if self._wire is None:
            future.set_exception(Unavailable("The broker cannot be reached."))
            return future
        inbox = f"{self._inbox}.{next(self._numbers)}"
        self.publish(subject, data, inbox, headers)
        self._answers[inbox] = future, time.monotonic() + timeout
        if not self._is_timing:
            self._time_requests()
        return future

    def subscribe(self, subject: str, handler: Handler, queue: str = "") -> Callable[[], None]:
        """`handler` runs as the socket is read, and must not block. Returns the function that unsubscribes."""
        sid = next(self._numbers)
        self._handlers[sid], self._subscriptions[sid] = handler, (subject, queue)
        if self._wire:
            self._wire.send_subscribe(subject, queue, sid)

        def unsubscribe() -> None:
            if self._handlers.pop(sid, None):
                del self._subscriptions[sid]
                if self._wire:
                    self._wire.send_unsubscribe(sid)

        return unsubscribe

    def expect(self, handler: Handler) -> str:
        """A private subject that costs the broker no subscription. `forget` it afterwards."""
        inbox = f"{self._inbox}.{next(self._numbers)}"
        self._expected[inbox] = handler
        return inbox

    def forget(self, inbox: str) -> None:
        self._expected.pop(inbox, None)

    def new_inbox(self) -> str:
        """A private subject to `subscribe` to, for JetStream deliveries, which arrive under their own subjects."""
        return f"{self._inbox}.pull.{next(self._numbers)}"

    async def persist(self, attempt: Callable[[], Awaitable[T]], patience: float = float("inf")) -> T:
        """Try something that is safe to repeat until the broker answers, or for `patience` seconds."""
        outage = Outage(self.service, patience)
        while True:
            try:
                return await attempt()
            except Unavailable as error:
                await outage.bear(error)

    def _on_message(self, sid: int, message: Message) -> None:
        if handler := self._handlers.get(sid):
            try:
                handler(message)
            except Exception:
                log.exception("broker.handler_failed")

    def _on_inbox(self, message: Message) -> None:
        if handler := self._expected.get(message.subject):
            handler(message)
        elif message.headers and message.status == NO_RESPONDERS:
            self._give_up(message.subject)
        elif (waiting := self._answers.pop(message.subject, None)) and not waiting[0].done():
            waiting[0].set_result(message)

    def _give_up(self, inbox: str) -> None:
        if (waiting := self._answers.pop(inbox, None)) and not waiting[0].done():
            waiting[0].set_exception(Unavailable())

    def _time_requests(self) -> None:
        now = time.monotonic()
        for inbox in [inbox for inbox, (_, deadline) in self._answers.items() if deadline <= now]:
            self._give_up(inbox)
        self._is_timing = bool(self._answers)
        if self._is_timing:
            self.loop.call_later(_TIMEOUT_STEP, self._time_requests)

    async def _keep(self) -> None:
        urls = [url if "://" in url else f"nats://{url}" for url in self.settings.nats_url]
        random.shuffle(urls)
        given, failures = urlsplit(urls[0]), 0
        while True:
            url, *others = urls
            urls = [*others, url]
            wire = Wire()
            try:
                await self._dial(wire, url)
                failures = 0
                await self._use(wire)
                # The cluster's other nodes, as this one named them, with the credentials that we were given.
                credentials = given.netloc.rpartition("@")[0]
                prefix = f"{given.scheme}://{credentials}@" if credentials else f"{given.scheme}://"
                named = [prefix + node.netloc.rpartition("@")[2] for node in wire.discovered_servers]
                urls = list(dict.fromkeys([*others, *named, url]))
            except (OSError, TimeoutError, nats.errors.Error) as error:
                failures += 1
                await wire.close()
                await asyncio.sleep(self._report(error, url, failures))
            finally:
                await wire.close()

    async def _dial(self, wire: Wire, url: str) -> None:
        async def on_error(error: Exception) -> None:
            if "permissions violation" in str(error).lower():
                log.warning("broker.forbidden", reason=str(error))

        settings = self.settings
        await wire.connect(
            url,
            name=f"runbus-{self.service}",
            user=settings.nats_user or None,
            password=settings.nats_password or None,
            token=settings.nats_token or None,
            user_credentials=settings.nats_credentials or None,
            tls=settings.tls(),
            error_cb=on_error,
            allow_reconnect=False,
            max_reconnect_attempts=1,
            reconnect_time_wait=0,
            connect_timeout=1,
            ping_interval=1,
            max_outstanding_pings=2,
        )

    async def _use(self, wire: Wire) -> None:
        self._wire, self.max_body = wire, wire.max_payload - _HEADROOM
        self.is_clustered = wire.is_clustered
        wire.listen(self._on_message)
        for sid, (subject, queue) in self._subscriptions.items():
            wire.send_subscribe(subject, queue, sid)
        self.connected.set()
        self._log.info("broker.connected")
        try:
            for callback in self.on_reconnect:
                callback()
            await wire.lost.wait()
            self._log.warning("broker.lost")
        finally:
            self._wire = None
            self.connected.clear()
            for inbox in list(self._answers):
                self._give_up(inbox)

    def _report(self, error: Exception, url: str, failures: int) -> float:
        """Returns how long to wait before the next try."""
        address = urlsplit(url).netloc.rpartition("@")[2]
        if "authoriz" in str(error).lower() or "authenticat" in str(error).lower():
            self.failure = ConfigError(f"The broker at {address} refused the credentials. Check the nats_* settings.")
            self._log.error("broker.refused", code="CONFIG", reason=self.failure.message)
            return _REFUSED.delay(failures)
        self.failure = Unavailable(f"The broker at {address} cannot be reached. Is it running, and is nats_url right?")
        if failures.bit_count() == 1:  # the 1st, 2nd, 4th, 8th...
            self._log.warning("broker.unreachable", address=address, reason=str(error) or type(error).__name__)
        return _RECONNECT.delay(failures)
