"""A `model.call` entry, read back into its request and its reply.

Beside `model`, `request`, `response`, `usage`, `command` and `world`, an entry holds:

    api        messages, chat, responses, or other
    id         the reply's own, by which a transcript names it; or null
    upstream   the host and port that were called; `path` is the path there
    status     the HTTP status, or null where there was no answer
    ended      complete, failed or cut-off; `error` says why, in the last two cases
    bytes      the size of the request
    ms         from the request's arrival to the end of the reply

`request` and `response` are null where there was no such body, or record.budget was spent.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from ..journal.chain import Entry
from ..journal.values import Json
from ..store.reader import Missing, Store
from .bodies import Bodies
from .replies import OTHER, parse, read_reply

CALL = "model.call"


@dataclass(frozen=True)
class ModelCall:
    entry: Entry
    request_body: bytes | None  # As it was sent, with secrets masked. None where the store does not have it.
    reply_body: bytes | None

    @property
    def api(self) -> str:
        return str(self.entry.data.get("api", OTHER))

    @property
    def id(self) -> str | None:
        return given if isinstance(given := self.entry.data.get("id"), str) else None

    @cached_property
    def request(self) -> Json | None:
        """None also for a body that is no JSON object."""
        return parse(self.request_body) if self.request_body else None

    @cached_property
    def reply(self) -> Json | None:
        """In the API's shape for a reply that is not streamed. Of one that was cut off, as much as came."""
        return read_reply(self.api, self.reply_body).whole if self.reply_body else None


def read_calls(entries: Iterable[Entry], store: Store) -> Iterator[ModelCall]:
    """Pass them in their order: each request is stored as what it adds to an earlier one."""
    bodies = Bodies(store)
    for entry in entries:
        if entry.type == CALL:
            yield ModelCall(entry, _body(bodies, entry.data.get("request")), _body(bodies, entry.data.get("response")))


def _body(bodies: Bodies, digest: object) -> bytes | None:
    try:
        return bodies.read(digest) if isinstance(digest, str) and len(digest) == 64 else None
    except (Missing, ValueError):
        return None
