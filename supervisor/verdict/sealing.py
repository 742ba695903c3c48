"""Ending a journal and signing what follows from it."""

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from ..durable import write_file
from ..errors import RecordingFailed, VerificationError
from ..home import RunFolder
from ..journal.reader import Reader
from ..journal.values import canonical
from ..journal.writer import Journal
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
        judgement = judge(facts)
        journal.append("run.end", {"outcome": judgement.outcome})
        journal.sync()
        for entry in reader:
            facts.add(entry)
        if reader.head != journal.head or reader.torn_bytes:
            raise VerificationError("the journal on disk is not the one that was written")
        write_file(folder.verdict, envelope.seal(canonical(statement(facts, judgement, reader)), key))
    except (OSError, VerificationError) as error:
        raise RecordingFailed(f"cannot seal run {folder.path.name}: {error}") from None
    return facts
