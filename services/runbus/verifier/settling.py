"""Settling an ended run. Every part may be repeated, and the request is acked last, so a crash only delays it."""

import time
from collections.abc import Callable
from contextlib import suppress

import msgspec

from runbus.broker.broker import Broker
from runbus.broker.jetstream import Conflict, StoreFull
from runbus.broker.replies import send_reply
from runbus.broker.results import Result
from runbus.broker.retries import keep_input
from runbus.broker.threads import Version
from runbus.errors import RunbusError
from runbus.lifecycle.endings import error_of
from runbus.lifecycle.history import PastRun
from runbus.lifecycle.keys import ThreadKey
from runbus.lifecycle.records import FORMAT
from runbus.lifecycle.status import Status
from runbus.lifecycle.thread import Thread, release
from runbus.verifier.held import HeldRun
from runbus.verifier.settings import VerifierSettings


class Expiry(msgspec.Struct, frozen=True):
    v: int
    thread: ThreadKey
    due_at: float


async def change_thread(
    broker: Broker, key: ThreadKey, decide: Callable[[Thread | None], Thread | None], guess: Version
) -> Version:
    """Write what `decide` makes of a thread; it returns its argument to leave the thread alone.

    `guess` saves a read when it is right. Only a write can prove that, so any other outcome is decided afresh.
    """
    version, fresh = guess, False
    while True:
        try:
            thread = decide(version.thread)
            if thread is not None and thread is not version.thread:
                return await broker.threads.write(key, version, thread)
            if fresh:
                return version
        except Conflict:
            pass
        except RunbusError as error:
            if fresh or error.kind == "service":
                raise
        version, fresh = await broker.threads.read(key, version), True


async def settle(run: HeldRun, broker: Broker, settings: VerifierSettings) -> None:
    ledger, turn, key = run.ledger, run.turn, run.key.thread_key
    assert ledger.ending is not None
    error, now = error_of(ledger.ending), time.time()
    past = PastRun(turn.digest, turn.request_seq, ledger.status, error.code if error else None)
    if run.rebuilt:  # its request may be parked for hours, and must come back soon if we get no further
        await broker.tickets.unpark(turn.ticket)
    await _publish_result(run, broker, past.code)
    if ledger.request.overrides.reply_to:
        await send_reply(broker.outbox, ledger.request, run.letter.id, ledger.ending, ledger.said())
    keep = _time_to_keep(run, settings)
    if keep is not None:
        expiry = msgspec.json.encode(Expiry(FORMAT, key, now + keep))
        await broker.jetstream.store(broker.subject("expiry", key.owner), expiry)

    def free(thread: Thread | None) -> Thread | None:
        if thread is None or thread.turn(run.key.run) is None:
            return thread
        history = ledger.fold(thread.history, at_head=thread.is_led_by(turn))
        return release(thread, turn, past, history, keep, now)

    version = await change_thread(broker, key, free, run.version)
    if run.rebuilt and ledger.progress.attempt:
        await broker.threads.sweep(key, version)
    if version.thread and (queue := version.thread.head.queue):
        broker.tickets.wake(queue[0].ticket)
    await broker.requests.drop_payload(run.letter)
    if ledger.progress.slot:
        broker.tickets.ack(ledger.progress.slot)
    if run.rebuilt:
        await broker.tickets.ack_surely(turn.ticket)
    else:
        broker.tickets.ack(turn.ticket)


async def _publish_result(run: HeldRun, broker: Broker, code: str | None) -> None:
    ledger, identity = run.ledger, run.ledger.request.identity
    assert ledger.ending is not None
    kept: list[int] = []
    if ledger.status is Status.FAILED and not run.doom:
        with suppress(StoreFull):  # a run that cannot be retried later is better than one that never ends
            kept = await keep_input(broker.inputs, ledger.request)
    ids = identity.owner, identity.thread_id, identity.run_id
    result = Result(FORMAT, run.agent, *ids, ledger.status, ledger.ending, input=kept)
    await broker.results.publish(result, code, f"{run.turn.request_seq}-{run.turn.accepted_at}")


def _time_to_keep(run: HeldRun, settings: VerifierSettings) -> float | None:
    limits = [run.ledger.options.keep_threads, settings.keep_events if run.thread.head.made_up else None]
    keep = min((limit for limit in limits if limit is not None), default=None)
    # The thread must outlast a redelivery of the request, which would otherwise look new.
    return None if keep is None else max(keep, 2 * settings.lease)
