"""Record what each attempt cost: the gateway's calls, and those that only the agent's transcript shows."""

import os
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import IO, TYPE_CHECKING

from ..cost.prices import PriceList
from ..cost.totals import TRANSCRIPT, Costs
from ..journal.entries import AttemptCost, ModelCost
from ..policy.agent_settings import effective_variables
from ..policy.models import CLAUDE_CLOUDS
from .session import Run

if TYPE_CHECKING:
    from ..cost.transcripts import LoggedCall, TranscriptUsage

CLOCK_SLACK_SECONDS = 0.02  # A file's times come from a coarser clock.
# With any of these, Claude Code does not use a subscription login.
CLAUDE_PAYS_BY_USE = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", *CLAUDE_CLOUDS)


class CostRecorder:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._began = 0.0
        self._logs: TranscriptUsage | None = None
        self._counted: set[object] = set()

    def begin_attempt(self) -> None:
        self._began, self._logs = time.time() - CLOCK_SLACK_SECONDS, None

    def end_attempt(self, attempt: int) -> None:
        """Write an `attempt.cost` entry, if there is any sign of a model call."""
        run = self._run
        costs, reply_ids = run.recorder.traffic.calls.take_costs()
        calls, reported = self._logs.finish() if self._logs else ([], None)
        if costs:
            # Some agents make up ids of their own. Then nothing shows which of their calls the gateway has missed.
            are_comparable = any(call.id in reply_ids for call in calls)
            calls = [call for call in calls if are_comparable and call.id and call.id not in reply_ids]
        logged = Costs(self._price(calls)).rows
        costs.add(logged)
        if run.model_budget:
            run.model_budget.add_costs(logged)
        has_preset = any(folder.transcripts for folder in run.request.policy.sandbox.private)
        if costs or has_preset or run.recorder.agent_detector.name:
            own = format(reported.normalize(), "f") if reported else None
            may_bypass = run.recorder.traffic.bypassed_gateway or run.recorder.sampled
            unseen = not costs and (may_bypass or not run.request.environment.upstreams)
            run.journal.append(AttemptCost(attempt=attempt, models=costs.rows, reported=own, unseen=unseen))

    def read_transcript(self, file: IO[bytes], *, existed_before: bool) -> None:
        """Count the calls in one of the attempt's transcripts, and rewind the file."""
        from ..cost.transcripts import TranscriptUsage

        if os.fstat(file.fileno()).st_ctime >= self._began:
            self._logs = self._logs or TranscriptUsage(self._began, self._counted)
            self._logs.read(file, existed_before=existed_before)
            file.seek(0)

    def _price(self, calls: "list[LoggedCall]") -> Iterator[ModelCost]:
        request = self._run.request
        prices = PriceList(request.policy.price)
        typed = [value for flag, value in pairwise(request.argv) if flag in ("-m", "--model")][-1:]
        on_subscription = bool(self._logs and self._logs.on_subscription)
        has_claude_login = any(call.agent == "claude" for call in calls) and self._uses_claude_login()
        for call in calls:
            for cost in prices.charge(call.steps, call.names or typed, None, TRANSCRIPT):
                cost.model = self._run.recorder.traffic.calls.mask_label(cost.model) or ""
                cost.subscription = has_claude_login if call.agent == "claude" else on_subscription
                yield cost

    def _uses_claude_login(self) -> bool:
        request = self._run.request
        names = [*CLAUDE_PAYS_BY_USE, "CLAUDE_CODE_OAUTH_TOKEN"]
        env = effective_variables(
            request.policy.sandbox.private, request.environment.for_agent(), os.environ, names, []
        )
        folder = Path(os.environ.get("CLAUDE_CONFIG_DIR") or os.path.expanduser("~/.claude"))
        has_login = bool(env.get("CLAUDE_CODE_OAUTH_TOKEN")) or os.path.exists(folder / ".credentials.json")
        return has_login and not any(map(env.get, CLAUDE_PAYS_BY_USE))
