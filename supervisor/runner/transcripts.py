"""Stores the agent's transcripts, and compares their claims with the journal before that is sealed."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from .. import limits, text
from ..audit.findings import ChurnDetector, excerpt
from ..backends import private_dirs
from ..journal.entries import StoredTranscript, masked
from ..journal.values import to_journal_value
from ..outcome.facts import MALFORMED
from ..policy.secrets import SecretMask
from ..runs.lookup import read_facts
from ..store.reader import CHUNK_BYTES, Store
from .cost import CostRecorder
from .session import Run

OUTPUT_SECONDS = 2


class TranscriptAudit:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._stored = False
        self._costs = CostRecorder(run)
        request, configured = run.request, run.request.policy.agent.transcript
        # Where `agent.transcript` may be. Resolved now, since the agent could put a link on the way.
        starts = [Path(), request.workspace] if configured else []
        self._candidates = [
            request.confinement.to_host(Path(os.path.realpath(start / os.path.expanduser(configured or ""))))
            for start in starts
        ]
        self._found: Path | None = None
        self._expected = bool(configured) or any(folder.transcripts for folder in request.policy.sandbox.private)
        self._rules = None
        if self._expected:
            from ..audit import rules

            self._rules = rules.load(rules.user_rule_files())

    def _stat_private_transcripts(self) -> dict[tuple[Path, Path], tuple[int, int, int]]:
        request = self._run.request
        if self._candidates:
            return {}
        return private_dirs.stat_transcripts(request.policy.sandbox, request.home.path, request.project, self._run.slot)

    @contextlib.contextmanager
    def store_transcripts(self, attempt: int) -> Iterator[None]:
        """Store the transcripts that the agent writes during the block, and record what the attempt cost."""
        self._costs.begin_attempt()
        before = self._stat_private_transcripts()
        yield
        self._stored = False
        if self._candidates:
            for pump in self._run.output_pumps:
                # The log may be the agent's output, on its way through us.
                pump.wait_until_delivered(within=OUTPUT_SECONDS)
            self._found = next((path for path in self._candidates if os.path.lexists(path)), self._candidates[0])
            subagents = private_dirs.glob_without_links(self._found.with_suffix(""), "subagents/**/agent-*.jsonl")
            files = [(self._found.parent, path) for path in (self._found, *subagents)]
        else:
            files = [file for file, state in self._stat_private_transcripts().items() if before.get(file) != state]
        if len(files) > limits.MAX_TRANSCRIPT_FILES:
            self._run.recorder.record_gap(
                "transcript", f"only {limits.MAX_TRANSCRIPT_FILES:,} of {len(files):,} transcripts were kept"
            )
        remaining = limits.MAX_TRANSCRIPT_BYTES
        for base, path in files[: limits.MAX_TRANSCRIPT_FILES]:
            try:
                with open(private_dirs.open_without_links(path), "rb") as file:
                    if (size := os.fstat(file.fileno()).st_size) > remaining:
                        raise OSError(
                            0, f"the limit for all transcripts together is {text.size(limits.MAX_TRANSCRIPT_BYTES)}"
                        )
                    remaining -= size
                    self._costs.read_transcript(file, existed_before=(base, path) in before)
                    self._store_file(file, size, path.relative_to(base), attempt)
            except OSError as error:
                self._run.recorder.record_gap("transcript", f"cannot keep the transcript {path.name}: {error.strerror}")
        self._costs.end_attempt(attempt)

    def _store_file(self, file: IO[bytes], size: int, name: Path, attempt: int) -> None:
        run, sizes = self._run, []

        def chunks() -> Iterator[bytes]:
            for chunk in _masked_chunks(file, size, run.request.environment.mask):
                run.journal.raise_if_failed()
                sizes.append(len(chunk))
                yield chunk

        digest, stored = run.store.put_chunks(chunks()) if size else run.store.put(b"")
        if not stored:
            raise OSError(0, "the storage limit, record.budget, is used up")
        self._stored = True
        stored_name, path = to_journal_value(name), to_journal_value(self._found)
        entry = StoredTranscript(name=stored_name, path=path, object=digest, size=sum(sizes), attempt=attempt)
        run.journal.append(entry)

    def finish(self) -> None:
        """Record the claims and findings. Without a transcript, only those that the journal shows by itself."""
        run = self._run
        run.journal.sync()
        if self._stored:
            try:
                self._compare()
                return
            except (*MALFORMED, RecursionError, MemoryError) as error:
                # The agent wrote that file, so a failure to parse it must not cost the run its verdict.
                run.log("audit.failed", "error", exc_info=error)
                why = f"reading the transcript raised {type(error).__name__} (SUPERVISOR_LOG=error shows where)"
                self._report_unchecked(why)
        elif self._expected:
            self._report_unchecked("no transcript was found")
        churn = ChurnDetector()
        churn.add_journal_file(run.folder.journal)
        for finding in churn.findings():
            run.recorder.record_finding(finding.id, finding.severity, finding.message, list(finding.steps))

    def _report_unchecked(self, why: str) -> None:
        severity = "med" if self._candidates else "low"
        self._run.recorder.record_finding(
            "transcript-missing", severity, f"{why}, so the agent's claims were not checked", []
        )

    def _compare(self) -> None:
        from ..audit import checks
        from ..audit.claims import compare
        from ..audit.transcripts.reader import FORMATS

        run, facts = self._run, read_facts(self._run.folder)
        assert self._rules is not None
        run.store.publish()
        with contextlib.closing(Store(run.store.folder)) as store:
            logs, others = compare.read_stored_transcripts(facts, store, self._rules)
            done = compare.compare(run.folder, facts, store, logs, self._rules, str(self._found or "") or None)
        if not logs:
            self._report_unchecked(f"{excerpt(others[0])} is not a transcript of {FORMATS}")
        for note in dict.fromkeys(note for each in logs if each.events for note in checks.reading_warnings(each)):
            run.recorder.record_gap("transcript", f"the transcript: {note}")
        if len(claims := compare.limit_claims(done.claims)) < len(done.claims):
            run.recorder.record_gap(
                "claims", f"{len(claims):,} of {len(done.claims):,} claims are listed; audit lists them all"
            )
        for claim in claims:
            run.journal.append(masked(compare.claim_entry(claim), run.recorder.mask.mask_nested))
        for finding in done.findings:
            run.recorder.record_finding(finding.id, finding.severity, finding.message, list(finding.steps))


def _masked_chunks(file: IO[bytes], size: int, mask: SecretMask) -> Iterator[bytes]:
    carry = b""
    while block := file.read(min(CHUNK_BYTES, size)):
        size -= len(block)
        safe, carry = mask.split(carry + block)
        yield from (safe[at : at + CHUNK_BYTES] for at in range(0, len(safe), CHUNK_BYTES))
    if carry:
        yield mask(carry)
