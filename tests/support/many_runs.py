"""Make many authentic runs in a moment, as signed copies of a real one."""

import os
import shutil

from supervisor.journal import chain
from supervisor.journal.reader import JournalReader
from supervisor.journal.values import canonical, format_timestamp, parse_timestamp
from supervisor.outcome.facts import gather_facts
from supervisor.outcome.rules import judge
from supervisor.state_dir import StateDir
from supervisor.verdict import sign


def copy_run(record, names, *, days_ago=0, change=None):
    """Copy a run once for each name, and return the ids. `change(entries)` may first edit its entries."""
    home, entries = StateDir(record.path.parent.parent), [*record.entries]
    key, ids = sign.load_signing_key(home), []
    entries = [entry | {"data": dict(entry["data"])} for entry in entries]
    if change:
        change(entries)
    times = [format_timestamp(int((parse_timestamp(entry["time"]) - 86400 * days_ago) * 1e9)) for entry in entries]
    encoded = [canonical(entry["data"]) for entry in entries]
    day = times[0][:10].replace("-", "")
    for number, name in enumerate(names, start=len(home.run_ids())):
        folder = home.run(f"{day}-{number:06d}-{os.urandom(2).hex()}")
        folder.path.mkdir()
        for log in record.path.glob("*.log*"):
            shutil.copyfile(log, folder.path / log.name)
        encoded[0] = canonical(entries[0]["data"] | {"run": folder.path.name, "name": name})
        head, lines = chain.GENESIS, []
        for seq, entry in enumerate(entries):
            _, head, line = chain.hash_and_format_line(
                encoded[seq], entry["salt"], head, seq, times[seq], entry["type"]
            )
            lines.append(line)
        folder.journal.write_bytes(b"".join(lines))
        facts = gather_facts(reader := JournalReader(folder.journal))
        statement = sign.verdict_statement(facts, judge(facts), reader)
        folder.verdict.write_bytes(sign.sign_envelope(canonical(statement), key))
        ids.append(folder.path.name)
    return ids
