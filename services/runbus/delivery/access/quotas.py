"""What one end user may ask for. Runs are counted in the broker, so the limits hold across replicas.

Nothing has to be given back when a run ends: a run counts for as long as its request is in the request stream, and that
is looked up only when the user seems to be at the limit.
"""

import asyncio
import ipaddress
import math
import secrets
import time
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from runbus.broker import formats
from runbus.broker.broker import Broker
from runbus.broker.jetstream import Conflict
from runbus.broker.streams import QUOTAS
from runbus.delivery.access.settings import AccessSettings
from runbus.errors import RequestError
from runbus.lifecycle.keys import token
from runbus.lifecycle.records import FORMAT
from runbus.lifecycle.request import Caller
from runbus.runtime.tasks import Tasks

_ACCOUNTS_CACHED = 10_000
_SUBMIT_SECONDS = 30.0
_RECOUNT_PAUSE = 0.25


class _Usage(msgspec.Struct, frozen=True):
    v: int = FORMAT
    paid_until: dict[str, float] = {}
    """For each rate. A run moves it on by its share of the period, and is refused if that is over a period ahead."""
    requests: list[int] = []
    submitting: dict[str, float] = {}


_decoder = msgspec.json.Decoder(_Usage)


@dataclass
class _Account:
    subject: str
    usage: _Usage = field(default_factory=_Usage)
    seq: int = 0
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    full_until: float = 0
    submitted: dict[str, list[int]] = field(default_factory=dict)
    """The sequence, if any, of each reservation that has been submitted. The next write takes them along."""


def account_of(caller: Caller, address: str) -> str | None:
    """A guest can take a new identity at will, so guests are counted by their address. Backends are not counted."""
    if caller.kind != "guest":
        return caller.owner if caller.kind == "user" else None
    try:
        ip = ipaddress.ip_address(address)
    except ValueError:
        return "guest:at:unknown"
    if isinstance(ip, ipaddress.IPv6Address):
        return f"guest:at:{ip.ipv4_mapped or ipaddress.ip_network((ip, 64), strict=False)}"
    return f"guest:at:{ip}"


class Quotas:
    def __init__(self, broker: Broker, settings: AccessSettings, tasks: Tasks) -> None:
        self._broker, self._settings, self._tasks = broker, settings, tasks
        self._stream = QUOTAS.stream(broker.namespace)
        self._accounts: OrderedDict[str, _Account] = OrderedDict()
        self._open = Counter[tuple[str, bool]]()

    @contextmanager
    def open_request(self, account: str, *, is_long: bool) -> Iterator[None]:
        """Streams and uploads are counted apart from quick requests, so that a user at the limit can still cancel."""
        name = account, is_long
        if self._open[name] >= self._settings.max_user_readers:
            raise self._refusal("You have too many requests open.", "max_user_readers", 1)
        self._open[name] += 1
        try:
            yield
        finally:
            self._open[name] -= 1
            if not self._open[name]:
                del self._open[name]

    @asynccontextmanager
    async def new_run(self, name: str, size: int) -> AsyncIterator[Callable[[int], None]]:
        """Count a run, or refuse it. In the block, give the request's sequence to the function that this yields."""
        account, nonce = self._account(name), secrets.token_hex(4)
        async with account.lock:
            await self._reserve(account, nonce, size)
        stored: list[int] = []
        try:
            yield stored.append
        finally:
            account.submitted[nonce] = stored
            self._tasks.start(self._confirm(account))

    async def _reserve(self, account: _Account, nonce: str, size: int) -> None:
        most = self._settings.max_user_runs
        while True:
            usage = account.usage
            self._charge(usage, size)  # a flood is refused here, from memory
            if len(usage.requests) + len(usage.submitting) >= most:
                usage = await self._recount(account, most)
            usage = replace(self._charge(usage, size), submitting=usage.submitting | {nonce: time.time()})
            if await self._write(account, usage):
                return

    def _charge(self, usage: _Usage, size: int) -> _Usage:
        now, paid_until = time.time(), {}
        for limit, amount, period, message in (
            ("user_runs_per_minute", 1, 60, "You have started too many runs."),
            ("user_bytes_per_day", size, 86_400, "You have sent too much today."),
        ):
            share = min(amount / getattr(self._settings, limit), 1)
            paid_until[limit] = max(usage.paid_until.get(limit, 0), now) + share * period
            if (wait := paid_until[limit] - now - period) > 0.001:
                raise self._refusal(message, limit, wait)
        return replace(usage, paid_until=paid_until)

    async def _recount(self, account: _Account, most: int) -> _Usage:
        if time.monotonic() > account.full_until:
            for pause in (0, 0.05):  # a run that the user has just seen end may not be settled yet
                await asyncio.sleep(pause)
                await self._read(account)
                usage, recent = account.usage, time.time() - _SUBMIT_SECONDS
                found = await asyncio.gather(*map(self._broker.requests.fetch, usage.requests))
                requests = [letter.seq for letter in found if letter]
                submitting = {nonce: at for nonce, at in usage.submitting.items() if at > recent}
                if len(requests) + len(submitting) < most:
                    return _Usage(FORMAT, usage.paid_until, requests, submitting)
            account.full_until = time.monotonic() + _RECOUNT_PAUSE
        raise self._refusal("You have too many runs going.", "max_user_runs", 1)

    async def _confirm(self, account: _Account) -> None:
        async with account.lock:
            while account.submitted:
                await self._write(account, account.usage)

    async def _write(self, account: _Account, usage: _Usage) -> bool:
        taken = list(account.submitted)
        requests = [seq for nonce in taken if nonce in usage.submitting for seq in account.submitted[nonce]]
        submitting = {nonce: at for nonce, at in usage.submitting.items() if nonce not in account.submitted}
        try:
            if usage is not account.usage or len(submitting) < len(usage.submitting):
                usage = _Usage(FORMAT, usage.paid_until, usage.requests + requests, submitting)
                data = msgspec.json.encode(usage)
                account.seq = await self._broker.jetstream.append(self._stream, account.subject, data, account.seq)
        except Conflict:
            await self._read(account)
            return False
        account.usage = usage
        for nonce in taken:
            del account.submitted[nonce]
        return True

    async def _read(self, account: _Account) -> None:
        stored = await self._broker.jetstream.last(self._stream, account.subject)
        account.seq, account.usage = (stored.seq, formats.read(_decoder, stored.data)) if stored else (0, _Usage())

    def _account(self, name: str) -> _Account:
        account = self._accounts.pop(name, None) or _Account(self._broker.subject("quota", token(name)))
        self._accounts[name] = account
        if len(self._accounts) > _ACCOUNTS_CACHED:
            self._accounts.popitem(last=False)
        return account

    def _refusal(self, message: str, limit: str, wait: float) -> RequestError:
        seconds, details = math.ceil(wait), {"limit": limit, "value": getattr(self._settings, limit)}
        message = f"{message} Try again in {seconds} second{'s' if seconds > 1 else ''}."
        return RequestError(message, code="TOO_MANY_REQUESTS", retry_after_seconds=seconds, details=details)
