import re
from pathlib import Path

import msgspec
import pytest

from supervisor.errors import Altered
from supervisor.journal import entries
from supervisor.journal.entries import ENTRY_TYPES, EntryData, MalformedEntry, RecordGap, RunEnd, dump, encode_data
from supervisor.journal.reader import JournalReader
from supervisor.journal.values import canonical
from supervisor.outcome.facts import gather_facts
from supervisor.policy import schema
from support import forging, independent
from support.inprocess import call
from support.records import run_start

TESTS = Path(__file__).parent.parent
DOCS = TESTS.parent / "docs"
# Words in the tables that are values, or refer to something else, and so are not keys of their row's type.
NOT_KEYS = {
    "run.start": "check",
    "tree.snapshot": "before after",
    "sandbox.start": "undeclared",
    "guard.denied": "write connect read login redirect address mount",
    "network.request": "http tunnel loopback gateway direct",
    "model.call": "messages chat responses gemini other complete failed",
    "agent.exit": "exit stopped timeout idle memory disk processes cost tokens model_calls",
    "check.result": "baseline final passed review void fixed newly_broken already_failing new_failing flaky never_run",
    "artifact.change": "target",
    "finding": "low med high",
    "claim": "confirmed contradicted unverifiable",
}


def documented_keys():
    """Return the words in code font in each entry type's rows of the documentation."""
    tables = (
        (DOCS / "formats.md").read_text().split("| type | data |\n|---|---|\n")[1],
        (DOCS / "network.md").read_text().split("| entry | keys |\n|---|---|\n")[1],
    )
    found = {}
    for row in (row for table in tables for row in table.split("\n\n")[0].splitlines()):
        _, types, keys, _ = row.split("|")
        for type in re.findall(r"`([\w.]+)`", types):
            found.setdefault(type, set()).update(re.findall(r"`(\w+)`", keys))
    return found


def own_keys(cls):
    return set(cls.__struct_encode_fields__)


def nested_keys(annotation):
    """Return the keys of a record and of all the records in it."""
    if isinstance(annotation, type) and issubclass(annotation, msgspec.Struct):
        return own_keys(annotation).union(*(nested_keys(field.type) for field in msgspec.structs.fields(annotation)))
    return set().union(*map(nested_keys, getattr(annotation, "__args__", ())))


def journal_of(tmp_path, *rest):
    lines = [("run.start", dump(run_start())), *rest]
    stamp = "2026-01-31T22:04:05.000000Z"
    written = [{"type": type, "data": data, "time": stamp, "salt": "0" * 32} for type, data in lines]
    (tmp_path / "j").write_bytes(independent.chained(written))
    return tmp_path / "j"


def test_documented_types_are_the_declared_ones():
    assert documented_keys().keys() == ENTRY_TYPES.keys()


@pytest.mark.parametrize("type", ENTRY_TYPES)
def test_documented_keys_are_the_declared_ones(type):
    documented, cls = documented_keys()[type], ENTRY_TYPES[type]
    assert own_keys(cls) - documented == set()
    assert documented - nested_keys(cls) - set(NOT_KEYS.get(type, "").split()) == set()


def test_every_key_of_a_policys_contract_is_declared():
    # A key that the record lacked would be left out of the signed contract without an error.
    renamed = {"check": "checks", "metric": "metrics"}
    contract = {renamed.get(key, key) for key in schema.ContractPolicy.model_fields} | {"inputs"}
    assert own_keys(entries.ContractDeclare) == contract
    assert own_keys(entries.DeclaredCheck) == {*schema.CheckSpec.model_fields, "run_sha256"}
    assert own_keys(entries.DeclaredMetric) == set(schema.MetricSpec.model_fields)
    assert own_keys(entries.DeclaredHoldout) == set(schema.HoldoutSpec.model_fields)


def test_records_keep_every_value_of_a_format_1_journal():
    def holds(whole, part):
        if isinstance(part, dict):
            return all(key in whole and holds(whole[key], value) for key, value in part.items())
        if isinstance(part, list):
            return len(whole) == len(part) and all(map(holds, whole, part))
        return whole == part

    read = [entry for path in (TESTS / "format-1/state/runs").glob("*/journal.jsonl") for entry in JournalReader(path)]
    assert read and [entry for entry in read if not holds(dump(entry.data), entry.raw)] == []


def test_unset_is_left_out_and_none_is_null():
    assert encode_data(RecordGap("a", "b")) == b'{"what":"a","why":"b"}'
    assert encode_data(RecordGap("a", "b", path=None)) == b'{"path":null,"what":"a","why":"b"}'


def test_text_that_is_not_utf8_is_written_as_base64():
    gap = entries.masked(RecordGap("a", "\udcff"), lambda value: value)
    assert encode_data(gap) == canonical({"what": "a", "why": {"base64": "/w=="}})


def test_unknown_types_and_keys_are_skipped_but_stay_in_the_raw_data(tmp_path):
    end = {"outcome": "passed", "later": 1}
    _, unknown, last = JournalReader(journal_of(tmp_path, ("some.day", {"a": 1}), ("run.end", end)))
    assert (unknown.type, unknown.data, unknown.raw) == ("some.day", EntryData(), {"a": 1})
    assert (last.data, last.raw) == (RunEnd("passed"), end)


@pytest.mark.parametrize("data", [{}, {"outcome": 1}])
def test_chained_entry_with_wrong_data_is_an_altered_journal(tmp_path, data):
    path = journal_of(tmp_path, ("run.end", data))
    with pytest.raises(MalformedEntry):
        list(JournalReader(path))
    with pytest.raises(Altered, match="step 1 has missing or invalid fields"):
        gather_facts(JournalReader(path))


def test_last_still_finds_a_run_whose_first_entry_is_malformed(project):
    project.run("true")
    newest = project.run("true")
    forging.rewrite(newest.path, lambda entries: entries[0]["data"].pop("argv"))
    refused = call(project, "verify", "last")
    assert refused.code != 0 and "was altered" in refused.err
