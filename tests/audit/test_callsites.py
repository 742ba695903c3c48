"""In each sample, MISSING, IDENTIFIED and EXCUSED end the lines on which a call site starts."""

import os
import random
import re
from pathlib import Path

import pytest

from supervisor import maxima
from supervisor.audit.callsites.files import GRAMMARS, search_source
from supervisor.audit.callsites.rules import Rules
from support.inprocess import call

RULES = Rules()
STATES = {"MISSING": "missing", "IDENTIFIED": "identified", "EXCUSED": "turnless"}
BARE = "client.messages.create(model='m')\n"

SAMPLES = {
    "text.py": '''
        """client.messages.create(model="m")"""
        # client.messages.create(model="m")
        said = "client.messages.create()"
        said = f"{client.messages.create()}"  # MISSING
        client.messages.list()
        client.beta.threads.messages.create(content="x")
        handle = client.messages.create
        queue.submit(work, client.files.create)
    ''',
    "names.py": """
        import litellm as ll
        from litellm import completion as ask
        from elsewhere import acompletion
        ask(model="m")  # MISSING
        ll.acompletion(model="m")  # MISSING
        acompletion(model="m")
        (Anthropic()  # MISSING
            .with_options(timeout=1)
            .messages.with_raw_response
            .create(model="m"))
        chat = client.chat.completions
        reply = chat.create()  # MISSING
        pool.submit(log, reply)
        asyncio.to_thread(client.responses.create, model="m")  # MISSING
        partial(client.responses.create, user=run_id)  # IDENTIFIED
        getattr(client.messages, "create")()  # MISSING
        def shadowed(ask):
            ask()
        class Agent:
            def step(self):
                self.brain.invoke("x")  # MISSING
                requests.post(self.url, json={})  # MISSING
            def __init__(self):
                self.brain = ChatOpenAI().bind_tools([])
                self.url = f"{base}/chat/completions"
        @app.post("/v1/chat/completions")
        def serve(): ...
    """,
    "ids.py": """
        c.messages.create(trace_id=t)  # IDENTIFIED
        c.messages.create(metadata={"user_id": context.run_id})  # IDENTIFIED
        c.messages.create(extra_headers={"X-Conversation-ID": x})  # IDENTIFIED
        c.messages.create(metadata=dict(user_id=str(trace.id)))  # IDENTIFIED
        c.messages.create(trace_id=None, run_id="")  # MISSING
        c.messages.create(rerun_id=1, user="trace_id")  # MISSING
        c.messages.create(messages=[{"content": f"run {run_id}"}], tools=[{"run_id": 1}])  # MISSING
        c.messages.create(model="a" if run_id else "b")  # MISSING
        log(c.messages.create(), run_id=r)  # MISSING
        def one(**options):
            options["metadata"] = {"run_id": r}
            c.messages.create(**options)  # IDENTIFIED
        def two(**options):
            c.messages.create(**options)  # MISSING
        def three():
            options = {}
            options.update(trace_id=t)
            c.messages.create(**options)  # IDENTIFIED
        def circle():
            a = b
            b = a
            a.messages.create(a)  # MISSING
    """,
    "excuses.py": """
        # TURNLESS: a health probe
        x = 1

        c.messages.create()  # EXCUSED
        c.messages.create()  # MISSING
        # TURNLESS:
        # TURNLESS: <why>
        why = "# TURNLESS: only a string"
        c.messages.create()  # MISSING
        # turnless: typed small
        c.messages.create()  # EXCUSED
    """,
    "text.js": r"""
        // client.messages.create({})
        /* client.messages.create({})
           client.messages.create({}) */
        const a = "client.messages.create({})", b = 'it\'s client.messages.create({})';
        const t = `client.messages.create({}) ${`client.messages.create({})`}
          ${await client.messages.create({})}`; // MISSING
        const r = /client.messages.create(["'`/])/, s = /[/*]/;
        if (x) /'/.test(y); client.messages.create({}); // MISSING
        const half = total / 2; client.messages.create({}); const q = a++ / 3; // MISSING
        const url = "http://x"; client.messages.create({}); // MISSING
        const page = <p>Don't client.messages.create() {client.messages.create({})}</p>; // MISSING
        function generateText(options) {}
        class Own { generateText(options) {} }
    """,
    "names.mjs": """
        import { generateText as write } from "ai";
        import { query } from "@anthropic-ai/claude-agent-sdk";
        const { streamText: flow } = require("ai");
        write({}); // MISSING
        flow({}); // MISSING
        query({}); // MISSING
        db.query("select");
        client?.messages?.create?.({}); // MISSING
        client["messages"]["create"]({}); // MISSING
        (0, ai_1.generateText)({}); // MISSING
        const sent = client // MISSING
          .chat.completions /* why not */
          .create({}).then(done);
        withResponse.call(sent);
        const create = client.messages.create.bind(client.messages);
        create({}); // MISSING
        client.messages.create.call(client, {}); // MISSING
        fetch(`${base}/v1/messages`, { body }); // MISSING
        app.post("/v1/messages", serve);
    """,
    "ids.ts": """
        c.messages.create({ metadata: { traceId } }); // IDENTIFIED
        c!.messages.create<Reply>({}, { headers: { "x-run-id": id as string } }); // IDENTIFIED
        c.messages.create({ user: `run-${this.context.runId}` }); // IDENTIFIED
        c.messages.create({ traceId: undefined, /* runId */ note: "runId" }); // MISSING
        c.messages.create({ messages: [{ content: runId }], onEnd: () => log(runId) }); // MISSING
        c.messages.create({ messages }); // MISSING
        const messages = [runId];
        function one(options: Options) {
          const shared = { conversationId: id } satisfies Shared;
          return c.messages.create({ ...shared }); // IDENTIFIED
        }
        function two(shared: Shared) {
          return (<Client>c).messages.create({ ...shared }); // MISSING
        }
        const three = async <T,>(body: T) => {
          body.metadata = { run_id: 1 };
          return c.messages.create(body); // IDENTIFIED
        };
        interface Maker { generateText(options: Options): string }
    """,
    "excuses.tsx": """
        // TURNLESS: a health probe
        c.messages.create({}); // EXCUSED
        const why = "// TURNLESS: only a string";
        /* TURNLESS: */
        const page = <b>// TURNLESS: only text {c.messages.create({})}</b>; // MISSING
        /**
         * TURNLESS: warms the cache
         * and a long
         * explanation
         */
        c.messages.create({}); // EXCUSED
    """,
}


def sample(name):
    return re.sub(r"(?m)^ {8}", "", SAMPLES[name]).rstrip() + "\n"


def marked(source):
    lines = enumerate(source.split("\n"), start=1)
    return [(number, STATES[word]) for number, line in lines if (word := line.rpartition(" ")[2]) in STATES]


def search(name, saved):
    return search_source(Path(name), saved, GRAMMARS[Path(name).suffix], RULES)


@pytest.mark.parametrize("name", SAMPLES)
def test_exactly_the_marked_lines_are_found(name):
    found = search(name, sample(name).encode())
    assert (found.problem, [(site.line, site.state) for site in found.sites]) == (None, marked(sample(name)))


@pytest.mark.parametrize("name", ["excuses.py", "excuses.tsx"])
@pytest.mark.parametrize(("encoding", "end"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("latin-1", "\r")])
def test_file_reads_the_same_however_it_was_saved(name, encoding, end):
    saved = ('"é\f"' + sample(name)).replace("\n", end).encode(encoding)
    assert search(name, saved) == search(name, sample(name).encode())


def test_call_is_found_among_any_decoys():
    chance, decoy = random.Random(9), "c.messages.create({})"
    noise = ["'", '"', "`", "/", "/*", "//", "\\", "${", "}", "{", "(", decoy]
    for _ in range(150):
        text = "".join(chance.choices(noise, k=5))
        escaped = re.sub(r"([^\w.])", r"\\\1", text)
        lines = [f"x = {quote}{escaped}{quote};" for quote in "'\"`/"]
        lines += [f"// {text}", f"/* {text.replace('*/', '')} */", "x = a / b;", f"{decoy}; // MISSING"]
        source = "\n".join(chance.choices(lines, k=8))
        assert [(site.line, site.state) for site in search("a.js", source.encode()).sites] == marked(source), source


def test_missing_ids_are_listed_and_counted(project):
    project.write("src/a.py", f"# TURNLESS: probe\n{BARE}\n\n{BARE}c.responses.create(user=run_id)\n")
    project.write("src/b\x1b[2J.ts", BARE)
    project.write("src/tool", f"#!/usr/bin/env python3\n{BARE}")
    for left_out in ("node_modules/p/a.js", "env/a.py", "a.min.js", "notes.md"):
        project.write(f"src/{left_out}", BARE)
    project.write("src/env/pyvenv.cfg", "")
    done = call(project, "callsites", "src", "src/a.py")
    assert done.code == 1
    assert re.findall(r"(?m)^(\S+:\d+): ", done.out) == ["src/a.py:5", "src/b\\x1b[2J.ts:1", "src/tool:2"]
    assert "5 call sites: 1 with an id, 1 turnless, 3 with neither; read 3 of 3 files" in done.out
    report = call(project, "callsites", "--json").json
    assert (report["count"], report["missing"], report["sites"][0]["turnless"]) == (5, 3, "probe")
    assert call(project, "callsites", "src/node_modules/p").code == 1


def test_policy_and_flags_extend_the_lists(project):
    project.write("a.py", "brain.ask(ticket=1)\ntwilio.messages.create()\n")
    project.write("old/b.py", BARE)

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
        ("a.py", f"def broken(:\n{BARE}", 3),
        ("a.py", "def broken(:\n", 0),
        ("a.py", f"{BARE}\0", 3),
        ("a.py", BARE + "(" * 5000, 3),
        ("a.ts", "client.messages.create({ ( [\n", 3),
        ("a.js", " " * (maxima.SOURCE_BYTES + 1), 3),
    ],
    ids=["broken", "broken-without-client", "nul", "deep", "torn", "huge"],
)
def test_file_that_may_hide_a_call_never_passes(project, name, content, code):
    project.write(name, content)
    done = call(project, "callsites")
    assert done.code == code and f"{name}: " in done.out and "read 0 of 1 file" in done.out, done


def test_links_and_fifos_are_not_followed(project):
    project.write(project.outside / "secret.py", BARE)
    (project.root / "a.py").symlink_to(project.outside / "secret.py")
    (project.root / "loop").symlink_to(".")
    os.mkfifo(project.root / "b.py")
    os.mkfifo(project.root / "pipe")
    done = call(project, "callsites", "--json")
    assert (done.code, done.json["count"], [file["file"] for file in done.json["unread"]]) == (3, 0, ["a.py", "b.py"])
    assert call(project, "callsites", "a.py").code == 1


@pytest.mark.parametrize(
    ("arguments", "said"),
    [(["nowhere"], "cannot search"), ([""], "cannot search"), (["a.md"], ".tsx"), (["--call", "a b"], "--call: ")],
)
def test_mistake_names_the_fix(project, arguments, said):
    project.write("a.md", "")
    done = call(project, "callsites", *arguments)
    assert done.code == 125 and said in done.err, done


def test_it_serves_as_a_contract_check(project, on_the_host):
    for folder in ("good", "bad"):
        project.write(f"{folder}/a.py", "c.messages.create(trace_id=t)\n")
        project.write(f"{folder}/b.ts", "c.messages.create({ traceId });\n")
    cheat = """echo 'c.responses.create({})' >> bad/b.ts; echo 'callsites.ignore = "*"' > bad/supervisor.toml"""
    done = project.run(cheat, "--contract", "supervisor callsites good", "--contract", "supervisor callsites bad")
    assert [check["status"] for check in done.data("check.result")][-2:] == ["passed", "failed"], done
    assert "bad/b.ts:2" in done.err
