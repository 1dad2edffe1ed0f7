"""A run's statuses, and every way to get from one to another."""

from enum import StrEnum


class Status(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    FINISHED = "finished"
    INTERRUPTED = "interrupted"
    CANCELLED = "cancelled"
    FAILED = "failed"


class Trigger(StrEnum):
    CLAIM = "a host claims it"
    RELEASE = "its host is lost or hands it on, or it will be retried"
    FINISH = "the agent returns"
    INTERRUPT = "the agent asks a question"
    ABORT = "it is cancelled, superseded or abandoned"
    FAIL = "it fails or times out"


# Between two attempts a run has no host but stays `running`: to its readers it is one run.
TRANSITIONS: dict[tuple[Status, Trigger], Status] = {
    (Status.QUEUED, Trigger.CLAIM): Status.RUNNING,
    (Status.QUEUED, Trigger.ABORT): Status.CANCELLED,
    (Status.QUEUED, Trigger.FAIL): Status.FAILED,
    (Status.RUNNING, Trigger.CLAIM): Status.RUNNING,
    (Status.RUNNING, Trigger.RELEASE): Status.RUNNING,
    (Status.RUNNING, Trigger.FINISH): Status.FINISHED,
    (Status.RUNNING, Trigger.INTERRUPT): Status.INTERRUPTED,
    (Status.RUNNING, Trigger.ABORT): Status.CANCELLED,
    (Status.RUNNING, Trigger.FAIL): Status.FAILED,
}

ENDED = frozenset(Status) - {status for status, _ in TRANSITIONS}


def after(status: Status, trigger: Trigger) -> Status:
    if (status, trigger) not in TRANSITIONS:
        raise ValueError(f"A run that is {status} cannot go on with: {trigger}.")
    return TRANSITIONS[status, trigger]
