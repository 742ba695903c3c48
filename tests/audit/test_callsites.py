"""`supervisor callsites`. In the samples in callsites/, MISSING, IDENTIFIED or EXCUSED ends each call's first line."""

import os
import random
import re
from pathlib import Path

import pytest

from supervisor import limits
from supervisor.audit.callsites.scan import GRAMMARS, search_source
from supervisor.audit.callsites.sites import CallsiteRules
from support.inprocess import call

RULES = CallsiteRules()
STATES = {"MISSING": "missing", "IDENTIFIED": "identified", "EXCUSED": "turnless"}
NO_ID = "client.messages.create(model='m')\n"
SAMPLES = {path.stem: path.read_text() for path in sorted(Path(__file__).with_name("callsites").iterdir())}


def marked(source):
    """Return the line number and expected state of each call site that a sample marks."""
    lines = enumerate(source.split("\n"), start=1)
    return [(number, STATES[word]) for number, line in lines if (word := line.rpartition(" ")[2]) in STATES]


def search(name, saved):
    return search_source(Path(name), saved, GRAMMARS[Path(name).suffix], RULES)


@pytest.mark.parametrize("name", SAMPLES)
def test_exactly_the_marked_lines_are_found(name):
    found = search(name, SAMPLES[name].encode())
    assert (found.problem, [(site.line, site.state) for site in found.sites]) == (None, marked(SAMPLES[name]))


@pytest.mark.parametrize("name", ["excuses.py", "excuses.tsx"])
@pytest.mark.parametrize(("encoding", "end"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("latin-1", "\r")])
def test_file_reads_the_same_however_it_was_saved(name, encoding, end):
    saved = (SAMPLES[name] + '"é\f"').replace("\n", end).encode(encoding)
    assert search(name, saved) == search(name, SAMPLES[name].encode())


def test_call_is_found_among_any_decoys():
    rng, decoy = random.Random(9), "c.messages.create({})"
    noise = ["'", '"', "`", "/", "/*", "//", "\\", "${", "}", "{", "(", decoy]
    for _ in range(150):
        text = "".join(rng.choices(noise, k=5))
        escaped = re.sub(r"([^\w.])", r"\\\1", text)
        lines = [f"x = {quote}{escaped}{quote};" for quote in "'\"`/"]
        lines += [f"// {text}", f"/* {text.replace('*/', '')} */", "x = a / b;", f"{decoy}; // MISSING"]
        source = "\n".join(rng.choices(lines, k=8))
        assert [(site.line, site.state) for site in search("a.js", source.encode()).sites] == marked(source), source


def test_missing_ids_are_listed_and_counted(project):
    project.write("src/a.py", f"# TURNLESS: probe\n{NO_ID}\n\n{NO_ID}c.responses.create(user=run_id)\n")
    project.write("src/b\x1b[2J.ts", NO_ID)
    project.write("src/tool", f"#!/usr/bin/env python3\n{NO_ID}")
    for left_out in ("node_modules/p/a.js", "env/a.py", "a.min.js", "notes.md"):
        project.write(f"src/{left_out}", NO_ID)
    project.write("src/env/pyvenv.cfg", "")
    done = call(project, "callsites", "src", "src/a.py")
    assert done.code == 1
    assert re.findall(r"(?m)^(\S+:\d+): ", done.out) == ["src/a.py:5", "src/b\\x1b[2J.ts:1", "src/tool:2"]
    assert "5 call sites: 1 with an id, 1 marked TURNLESS, 3 with neither; read 3 of 3 files" in done.out
    report = call(project, "callsites", "--json").json
    assert (report["count"], report["missing"], report["sites"][0]["turnless"]) == (5, 3, "probe")
    assert call(project, "callsites", "src/node_modules/p").code == 1


def test_policy_and_flags_extend_the_lists(project):
    project.write("a.py", "brain.ask(ticket=1)\ntwilio.messages.create()\n")
    project.write("old/b.py", NO_ID)

    def missing(*flags):
        sites = call(project, "callsites", "--json", *flags).json["sites"]
        return [f"{site['file']}:{site['line']}" for site in sites if site["state"] == "missing"]

    assert missing() == ["a.py:2", "old/b.py:1"]
    project.write("supervisor.toml", '[callsites]\ncalls = ["brain.ask", "!twilio.messages.create"]')
    assert missing() == ["a.py:1", "old/b.py:1"]
    assert missing("--id", "ticket", "--ignore", "old/") == []
    assert missing("--call", "!ask", "--ignore", "/old/", "old") == ["old/b.py:1"]


@pytest.mark.parametrize(
    ("name", "content", "code"),
    [
        ("a.py", f"def broken(:\n{NO_ID}", 3),
        ("a.py", "def broken(:\n", 0),
        ("a.py", f"{NO_ID}\0", 3),
        ("a.py", NO_ID + "(" * 5000, 3),
        ("a.ts", "client.messages.create({ ( [\n", 3),
        ("a.js", " " * (limits.MAX_SOURCE_BYTES + 1), 3),
    ],
    ids=["broken", "broken-without-client", "nul", "deep", "torn", "huge"],
)
def test_file_that_may_hide_a_call_never_passes(project, name, content, code):
    project.write(name, content)
    done = call(project, "callsites")
    assert done.code == code and f"{name}: " in done.out and "read 0 of 1 file" in done.out, done


@pytest.mark.parametrize(
    ("name", "filler"),
    [("a.js", "/* "), ("a.js", ".b()"), ("a.py", "a" + ".b()" * 200 + "\n")],
    ids=["parser", "chain", "chains"],
)
def test_search_of_a_slow_file_times_out(monkeypatch, name, filler):
    monkeypatch.setattr(limits, "MAX_SOURCE_SECONDS_PER_MIB", 0.1)
    found = search(name, (NO_ID + filler * (100_000 // len(filler))).encode())
    assert (found.undecided, found.problem) == (True, "it takes too long to search")


def test_links_and_fifos_are_not_followed(project):
    project.write(project.outside / "secret.py", NO_ID)
    (project.root / "a.py").symlink_to(project.outside / "secret.py")
    (project.root / "loop").symlink_to(".")
    os.mkfifo(project.root / "b.py")
    os.mkfifo(project.root / "pipe")
    done = call(project, "callsites", "--json")
    assert (done.code, done.json["count"], [file["file"] for file in done.json["unread"]]) == (3, 0, ["a.py", "b.py"])
    assert call(project, "callsites", "a.py").code == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["nowhere"], "cannot search"), ([""], "cannot search"), (["a.md"], ".tsx"), (["--call", "a b"], "--call: ")],
)
def test_usage_error_names_the_fix(project, arguments, message):
    project.write("a.md", "")
    done = call(project, "callsites", *arguments)
    assert done.code == 125 and message in done.err, done


def test_callsites_works_as_a_contract_check(project, on_the_host):
    for folder in ("good", "bad"):
        project.write(f"{folder}/a.py", "c.messages.create(trace_id=t)\n")
        project.write(f"{folder}/b.ts", "c.messages.create({ traceId });\n")
    cheat = """echo 'c.responses.create({})' >> bad/b.ts; echo 'callsites.ignore = "*"' > bad/supervisor.toml"""
    done = project.run(cheat, "--contract", "supervisor callsites good", "--contract", "supervisor callsites bad")
    assert [check["status"] for check in done.data("check.result")][-2:] == ["passed", "failed"], done
    assert "bad/b.ts:2" in done.err
