"""Ending a journal and signing what follows from it."""

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from ..durable import write_file
from ..errors import RecordingFailed, VerificationError
from ..home import RunFolder
from ..journal.reader import Reader
from ..journal.values import canonical
from ..journal.writer import RESERVE, Journal
from ..outcome.facts import Facts, gather
from ..outcome.rules import judge
from . import envelope
from .statement import statement


def seal(folder: RunFolder, journal: Journal, key: Ed25519PrivateKey) -> Facts:
    """The outcome comes from the file, read back as a verifier would read it."""
    try:
        journal.sync()
        reader = Reader(folder.journal)
        facts = gather(reader)
        journal.append("run.end", {"outcome": judge(facts).outcome})
        journal.sync()
        for entry in reader:
            facts.add(entry)
        if reader.head != journal.head or reader.torn_bytes:
            raise VerificationError("the journal on disk is not the one that was written")
        sign(folder, facts, reader, key)
    except (OSError, VerificationError) as error:
        raise RecordingFailed(f"cannot seal run {folder.path.name}: {error}") from None
    return facts


def sign(folder: RunFolder, facts: Facts, journal: Reader, key: Ed25519PrivateKey) -> None:
    (folder.path / RESERVE).unlink(missing_ok=True)
    write_file(folder.verdict, envelope.seal(canonical(statement(facts, judge(facts), journal)), key))
