"""RFC 3161 time stamps over a verdict's signature."""

import base64
import re
import threading
from dataclasses import dataclass
from datetime import datetime, timezone
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from .. import limits, text
from ..console import notice
from ..errors import Altered, CannotDecide, SupervisorError, UsageError
from ..fs import read_file, write_file
from ..journal.values import name_text
from ..outcome.facts import Facts
from ..state_dir import RunFolder
from . import sign

if TYPE_CHECKING:
    from cryptography import x509


class NotAnchored(SupervisorError):
    """The time-stamp authority gave no stamp."""


@dataclass(frozen=True)
class Stamp:
    time: datetime
    checked: bool  # Whether it leads to a root that the user trusts. If not, anyone could have made it.

    @property
    def formatted_time(self) -> str:
        return f"{self.time:%Y-%m-%d %H:%M:%S} UTC"


def check_url(url: str, source: str) -> str:
    """Return an authority's URL if it is valid. `source` names the flag or key, for the error."""
    try:
        parts = urlsplit(url.strip())
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and "@" not in parts.netloc
    except ValueError:
        valid = False
    if not valid or not re.fullmatch(r"[!-~]+", url.strip()):
        raise UsageError(f"{source} must be an http or https address with no password, like https://tsa.example.org/")
    return url.strip()


def configured_url(facts: Facts) -> str | None:
    """Return the authority's URL from the run's policy, if it has one."""
    url = facts.start.data.policy.get("anchor", {}).get("url")
    return name_text(url) if url else None


def anchor_if_configured(folder: RunFolder, facts: Facts, url: str | None = None) -> None:
    """Anchor a run of this host if its policy asks for that. A failure is only a notice: the verdict stays valid."""
    if url := url or configured_url(facts):
        try:
            anchor(folder, url)
        except (SupervisorError, OSError, KeyboardInterrupt) as error:
            why = str(error) or "stopped"
            notice(
                f"the run got no time stamp: {why}", hint=f"Try again with: supervisor anchor {facts.run} --url {url}"
            )


def anchor(folder: RunFolder, url: str) -> Stamp:
    """Get a time stamp for a run's verdict from the authority at `url`, and save it."""
    from rfc3161_client import HashAlgorithm, TimestampRequestBuilder, decode_timestamp_response

    signature = sign.signature(sign.read_verdict(folder))
    request = TimestampRequestBuilder().data(signature).hash_algorithm(HashAlgorithm.SHA256).build()
    answer = _post(check_url(url, "anchor.url"), request.as_bytes())
    try:
        stamp = verify_stamp(answer, signature)
        if decode_timestamp_response(answer).tst_info.nonce != request.nonce:
            raise Altered
    except Altered:
        raise NotAnchored(f"{url} did not answer with a time stamp for this verdict") from None
    write_file(folder.stamp, answer, replace=False)
    return stamp


def _post(url: str, body: bytes) -> bytes:
    import http.client
    import urllib.request

    class NoRedirects(urllib.request.HTTPRedirectHandler):
        def redirect_request(self, *_: object, **__: object) -> None:
            return None

    results: list[bytes | str] = []

    def send() -> None:
        request = urllib.request.Request(url, body, {"Content-Type": "application/timestamp-query"})
        try:
            with urllib.request.build_opener(NoRedirects).open(request, timeout=limits.MAX_STAMP_SECONDS) as response:
                results.append(response.read(limits.MAX_STAMP_BYTES))
        except (OSError, ValueError, http.client.HTTPException) as error:
            results.append(str(error if hasattr(error, "code") else getattr(error, "reason", error)))

    # A socket's timeout does not limit a DNS lookup, or a response that arrives slowly.
    thread = threading.Thread(target=send, name="anchor", daemon=True)
    thread.start()
    thread.join(limits.MAX_STAMP_SECONDS)
    answer = results[0] if results else f"no answer within {limits.MAX_STAMP_SECONDS} seconds"
    if isinstance(answer, str):
        raise NotAnchored(f"the authority at {url} gave no time stamp ({text.shorten(answer, 100)})")
    return answer


def read_stamp_file(folder: RunFolder) -> bytes | None:
    return sign.read_attachment(folder.stamp, limits.MAX_STAMP_BYTES)


def load_stamp(folder: RunFolder) -> Stamp | None:
    """Return a run's time stamp, if it has one. Its authority is not checked."""
    data = read_stamp_file(folder)
    return None if data is None else verify_stamp(data, sign.signature(sign.read_verdict(folder)))


def verify_stamp(data: bytes, signature: bytes, roots: Path | None = None) -> Stamp:
    """Parse a time stamp and check that it covers `signature`. With `roots`, also check its authority."""
    from rfc3161_client import VerificationError, VerifierBuilder, decode_timestamp_response

    try:
        response = decode_timestamp_response(data)
        info = response.tst_info
        time, imprint = info.gen_time, info.message_imprint.message
    except BaseException as error:
        # The parser is Rust, whose panics are not Exceptions.
        if isinstance(error, KeyboardInterrupt | SystemExit):
            raise
        raise Altered("the time stamp was altered: it is not a successful RFC 3161 response") from None
    if response.status != 0 or imprint != sha256(signature).digest():
        raise Altered(
            "the time stamp was made for another verdict: the record was signed again, or the files of two runs were "
            "mixed"
        )
    if roots is not None:
        try:
            VerifierBuilder(roots=_read_roots(roots)).build().verify_message(response, signature)
        except (VerificationError, ValueError) as error:
            if "certificate verify error" not in str(error):
                raise Altered("the time stamp was altered: its signature does not match") from None
            raise CannotDecide(
                f"the time stamp's authority is not certified by any root certificate in {roots}."
            ) from None
    return Stamp(time.replace(tzinfo=time.tzinfo or timezone.utc), roots is not None)


def _read_roots(path: Path) -> list["x509.Certificate"]:
    from cryptography import x509  # Slow to import, and every run comes through this module.

    try:
        data = read_file(path, limits.MAX_TSA_ROOTS_BYTES, pipe=True)
        if data.startswith(b"\x30\x82"):
            return [x509.load_der_x509_certificate(data)]
        # If it was pasted from an email or a chat, it may be indented or rewrapped.
        bodies = re.findall(r"BEGIN CERTIFICATE-*([^-]*)-*END CERTIFICATE", text.decode(data))
        if bodies:
            return [x509.load_der_x509_certificate(base64.b64decode(body)) for body in bodies]
    except OSError as error:
        raise UsageError(f"--tsa-root: cannot read {path}: {error.strerror}") from None
    except (ValueError, x509.InvalidVersion):
        pass
    raise UsageError(
        f"--tsa-root: {path} holds no certificate in PEM", hint="Get the root certificate from the authority."
    )
