"""Ids are any text. Their tokens are safe in a subject, where they can match nothing but themselves."""

import hashlib
import re
from typing import NamedTuple

NAME = re.compile(r"[A-Za-z0-9_-]{1,128}")
DEFAULT_OWNER = "default"
LONGEST_OWNER = 512
_RUN_PATH = re.compile(r"[\w=-]{1,128}\.[\w=-]{1,128}\.[\w=-]{1,128}", re.ASCII)


def token(identifier: str) -> str:
    if NAME.fullmatch(identifier):
        return identifier
    return "=" + hashlib.sha256(identifier.encode(errors="surrogatepass")).hexdigest()[:32]


def is_user_name(owner: str) -> bool:
    """Whether an end user's token may name this owner. The reserved names are runbus's to give."""
    return 0 < len(owner) <= LONGEST_OWNER and owner != DEFAULT_OWNER and not owner.startswith(("guest:", "channel:"))


class ThreadKey(NamedTuple):
    owner: str
    thread: str

    @classmethod
    def of(cls, owner: str, thread_id: str) -> "ThreadKey":
        return cls(token(owner), token(thread_id))

    def run(self, run_id: str) -> "RunKey":
        return RunKey(self.owner, self.thread, token(run_id))

    @property
    def path(self) -> str:
        return ".".join(self)


class RunKey(NamedTuple):
    owner: str
    thread: str
    run: str

    @classmethod
    def of(cls, owner: str, thread_id: str, run_id: str) -> "RunKey":
        return cls(token(owner), token(thread_id), token(run_id))

    @classmethod
    def from_subject(cls, subject: str) -> "RunKey":
        return cls(*subject.split(".")[-3:])

    @property
    def is_valid(self) -> bool:
        """Whether a key that was received, not made with `of`, consists of tokens."""
        return _RUN_PATH.fullmatch(".".join(self)) is not None

    @property
    def thread_key(self) -> ThreadKey:
        return ThreadKey(self.owner, self.thread)

    @property
    def path(self) -> str:
        return ".".join(self)


def derive_id(*parts: object) -> str:
    """An id that is the same whenever `parts` are."""
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()
