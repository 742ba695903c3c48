"""Record network requests and model calls. The gateway's thread queues them, and the recorder's thread writes them."""

import contextlib
import itertools
import json
import socket
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from pathlib import Path

from msgspec import structs

from .. import limits
from ..backends.sandbox import Sandbox
from ..cost.totals import Costs
from ..gateway.events import EgressEvent, EgressRequest, GatewayCall
from ..journal.entries import ModelExchange, ModelRequest, NetworkRequest, TokenUsage, dump, load, masked, unset_if_none
from ..journal.reader import JournalReader
from ..journal.values import Name, to_name
from ..journal.writer import Journal
from ..policy.hosts import Address, join_host_port, parse_address
from ..policy.secrets import SecretMask
from ..procfs import listening_ports
from ..replay import model_calls
from ..store.writer import StoreWriter

STARTED_CALLS_FILE = "calls-begun.jsonl"
LOST_CALL_ERROR = "supervisor was killed before it had recorded this call"

DNS_LOOKUP = 0  # The tracer sends this in place of a socket's inode.
PORT_CACHE_SECONDS = 2  # Reading the kernel's table of ports takes milliseconds, so it is cached.
MAX_REMEMBERED_SOCKETS = 65536

UNREACHABLE = "cannot be reached directly: the sandbox has its own network"
NO_DNS = "is a DNS server, and the sandbox's own network has no DNS"
NOT_FORWARDED = "is a service on this machine, but the sandbox has its own localhost"

OnGap = Callable[[str, str], None]  # Called with what is missing from the record, and why.


class ModelCallRecorder:
    """Writes an entry for each model call when it ends, and puts its bodies in the store."""

    def __init__(self, journal: Journal, store: StoreWriter, mask: SecretMask, record_gap: OnGap) -> None:
        self._journal = journal
        self._store = store
        self._mask = mask
        self._record_gap = record_gap
        self._numbers = itertools.count(1)
        self._recent = model_calls.RecentRequests()
        self._costs, self._reply_ids = Costs(), set[str]()

    def begin(self, call: GatewayCall) -> None:
        """Number a call and list it beside the journal before it is sent, so that a crash cannot hide it.

        This runs on the gateway's thread. `lost_calls` reads the list.
        """
        call.number = next(self._numbers)
        # If this write fails, the journal's will too, and that ends the run.
        with contextlib.suppress(OSError), open(self._journal.path.with_name(STARTED_CALLS_FILE), "a") as started:
            started.write(json.dumps(dump(self._request_fields(call))) + "\n")

    def write(self, call: GatewayCall, command: int | None, world: bytes | None, when: int) -> None:
        reply_body = call.reply.whole or {}
        request, response = self._store_bodies(call)
        ended, error = call.ending()
        if call.reply_too_long:
            self._record_gap("models", "a model's reply was too long, so only a part of it was stored")
        cost = [structs.replace(row, model=self.mask_label(row.model) or "") for row in call.cost]
        data = ModelExchange(
            **structs.asdict(self._request_fields(call)),
            model=self.mask_label(call.request_json.get("model") or reply_body.get("model")),
            id=self.mask_label(reply_body.get("id")),
            request=request,
            response=response,
            status=call.status,
            ended=ended,
            error=self.mask_label(error),
            usage=TokenUsage(**usage) if (usage := call.usage) else None,
            command=command,
            world=None if world is None else to_name(world),
            ms=round(1000 * call.seconds),
            cost=cost,
        )
        self._journal.append(data, when)
        self._costs.add(cost)
        self._reply_ids.update(filter(None, [data.id]))

    def take_costs(self) -> tuple[Costs, set[str]]:
        """Return the cost and the reply ids of the calls that were written since this was last called."""
        taken, self._costs, self._reply_ids = (self._costs, self._reply_ids), Costs(), set()
        return taken

    def _request_fields(self, call: GatewayCall) -> ModelRequest:
        return ModelRequest(
            number=call.number,
            api=model_calls.api_of(call.path),
            upstream=call.upstream,
            path=self.mask_label(call.path),
            bytes=len(call.request),
        )

    def mask_label(self, value: object) -> str | None:
        """Mask and shorten a text for an entry. Return None for any other value."""
        if not isinstance(value, str):
            return None
        return self._mask(value.encode(errors="replace")).decode(errors="replace")[: limits.MAX_LABEL_TEXT_CHARACTERS]

    def _store_bodies(self, call: GatewayCall) -> tuple[str | None, str | None]:
        """Store a call's request and reply, and return the digest of each that was stored."""
        request_body = self._mask(call.request)
        if request := self._store_body(request_body, self._recent.base_for(request_body)):
            self._recent.add(request)
        reply_body = self._mask(call.reply_to_store)
        response = self._store_body(reply_body, request) if reply_body else None
        return request and request.digest, response and response.digest

    def _store_body(self, data: bytes, base: model_calls.Body | None) -> model_calls.Body | None:
        data = data[: limits.MAX_MODEL_BODY_BYTES]  # Masking can lengthen it.
        digest, stored = self._store.put(model_calls.encode(data, base))
        if not stored:
            self._record_gap(
                "models",
                "the run stored as much as record.budget allows, so the text of some model calls was not stored",
            )
        return model_calls.extend_chain(base, digest, data) if stored else None


def lost_calls(journal: Path, entries: int, world: Name | None) -> list[ModelExchange]:
    """Return the calls that a crashed run started, but that are not among its journal's first `entries`."""
    try:
        lines = journal.with_name(STARTED_CALLS_FILE).read_bytes().splitlines()
    except OSError:
        return []
    intact = itertools.islice(JournalReader(journal), entries)
    recorded = {entry.data.number for entry in intact if isinstance(entry.data, ModelExchange)}
    started = filter(None, map(model_calls.parse, lines))  # A power cut may have truncated a line.
    calls = (load(line, ModelExchange) for line in started)
    lost = (call for call in calls if call.number not in recorded)
    return [structs.replace(call, ended="cut-off", error=LOST_CALL_ERROR, world=world) for call in lost]


def delete_started_calls(journal: Path) -> None:
    """Delete the list of started calls. Call it once the run is sealed."""
    with contextlib.suppress(OSError):
        journal.with_name(STARTED_CALLS_FILE).unlink()


class DirectConnections:
    """Decides the outcome of connections that bypass the proxy, and which flag would have allowed them."""

    def __init__(self) -> None:
        self.own_listeners: set[tuple[str, int]] = set()  # The proxy and the gateway, which report for themselves.
        self._host_ports: set[int] = set()
        self._stale_at = 0.0

    def classify(self, sandbox: Sandbox, inode: int, sockaddr: bytes) -> EgressRequest | None:
        """Describe a connection as a request to record. Return None if it stays inside the sandbox."""
        address, port = parse_sockaddr(sockaddr)
        if address is None or (str(address), port) in self.own_listeners:
            return None
        request = EgressRequest(str(address), port, "direct", inode)
        if not sandbox.confinement.own_network or "network" in sandbox.active_guards.unguarded:
            return None if inode == DNS_LOOKUP else request
        if inode == DNS_LOOKUP:
            return request._replace(allowed=False, why=NO_DNS)
        if not (address.is_loopback or address.is_unspecified):
            return request._replace(allowed=False, why=UNREACHABLE, allow=join_host_port(request.host, port))
        is_forwarded = any(port == listener for _, listener in self.own_listeners)
        if self._is_served_on_host(port) and not is_forwarded and port not in listening_ports(sandbox.tracer):
            return request._replace(allowed=False, why=NOT_FORWARDED, allow=f"localhost:{port}")
        return None

    def _is_served_on_host(self, port: int) -> bool:
        if time.monotonic() >= self._stale_at:
            self._host_ports, self._stale_at = listening_ports("self"), time.monotonic() + PORT_CACHE_SECONDS
        return port in self._host_ports


def parse_sockaddr(sockaddr: bytes) -> tuple[Address | None, int]:
    family, port = int.from_bytes(sockaddr[:2], "little"), int.from_bytes(sockaddr[2:4], "big")
    packed = sockaddr[4:8].ljust(4) if family == socket.AF_INET else sockaddr[8:24].ljust(16)
    return parse_address(socket.inet_ntop(family, packed)), port


class TrafficRecorder:
    """Records requests and model calls in order, each with the command that made it."""

    def __init__(self, journal: Journal, store: StoreWriter, mask: SecretMask, record_gap: OnGap) -> None:
        self._journal = journal
        self._mask = mask
        self._record_gap = record_gap
        self._queue: deque[tuple[int, EgressEvent]] = deque()
        self._commands: OrderedDict[int | None, int | None] = OrderedDict()  # By the inode of the socket.
        self._recorded_targets: set[tuple[int | None, str, int]] = set()
        self._requests = self._events_complete_until = self._last_batch = 0
        self.calls = ModelCallRecorder(journal, store, mask, record_gap)
        self.bypassed_gateway = False
        self.direct = DirectConnections()

    def queue_event(self, event: EgressEvent) -> None:
        """Queue an event of the agent's until the tracer has named its command. Thread-safe."""
        self._queue.append((time.time_ns(), event))

    def record_check_event(self, event: EgressEvent) -> None:
        """Record a check's request at once, since checks are not traced. Thread-safe."""
        if isinstance(event, EgressRequest):
            self._write_request(event._replace(by_check=True), None, None)

    def on_connect(self, sandbox: Sandbox, command: int | None, socket_inode: bytes, sockaddr_hex: bytes) -> None:
        """Handle the tracer's `connect` event: remember the socket's command, and record a direct connection."""
        if inode := int(socket_inode):
            self._commands[inode] = command
            if len(self._commands) > MAX_REMEMBERED_SOCKETS:
                self._commands.popitem(last=False)
        request = self.direct.classify(sandbox, inode, bytes.fromhex(sockaddr_hex.decode()))
        if request and (command, request.host, request.port) not in self._recorded_targets:
            if self._requests <= limits.MAX_NETWORK_REQUESTS:
                self._recorded_targets.add((command, request.host, request.port))
            self._write_request(request, command, None)

    def after_batch(self, sandbox: Sandbox) -> None:
        """Write what is ready after a batch of tracer events, which is complete up to the previous batch's end."""
        self._events_complete_until = self._last_batch
        self.write(sandbox)
        self._last_batch = time.time_ns()

    def write(self, sandbox: Sandbox, until: int | None = None, *, wait_for_tracer: bool = True) -> None:
        """Write the events queued up to `until`, so that a model call precedes the command that its reply asked for."""
        while self._queue and (until is None or self._queue[0][0] <= until):
            when, event = self._queue[0]
            if wait_for_tracer and event.inode not in self._commands and when > self._events_complete_until:
                return  # The tracer's event for this socket may still be in the pipe.
            self._queue.popleft()
            command = self._commands.get(event.inode)
            if isinstance(event, EgressRequest):
                self._write_request(event, command, when)
            else:
                self.calls.write(event, command, sandbox.world, when)

    def _write_request(self, request: EgressRequest, command: int | None, when: int | None) -> None:
        self._requests += 1
        self.bypassed_gateway |= request.allowed and request.via != "gateway" and not (request.why or request.by_check)
        if self._requests <= limits.MAX_NETWORK_REQUESTS:
            data = NetworkRequest(
                host=request.host,
                port=request.port,
                via=request.via,
                allowed=request.allowed,
                command=command,
                method=unset_if_none(request.method),
                address=unset_if_none(request.address),
                why=unset_if_none(request.why),
                allow=unset_if_none(request.allow),
                by_check=unset_if_none(request.by_check),
            )
            self._journal.append(masked(data, self._mask.mask_nested), when)
        elif self._requests == limits.MAX_NETWORK_REQUESTS + 1:
            why = f"only the first {limits.MAX_NETWORK_REQUESTS:,} network requests were recorded"
            self._record_gap("network", why)
