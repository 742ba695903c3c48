"""How a run recorded its workspace, read back from its journal."""

from pathlib import Path

from ..journal.values import Json, from_name, name_text
from ..outcome.facts import Facts
from ..outcome.rules import artifact_patterns, declared_patterns
from ..patterns import Patterns, exactly
from ..tree.ignoring import Ignoring


class Recorded:
    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._record: Json = facts.start.data["policy"]["record"]
        self.workspace = Path(name_text(facts.start.data["workspace"]))
        self.keep = int(self._record["keep"])
        self.budget = int(self._record["budget"])
        self.inputs = Patterns(map(name_text, self._record["inputs"]))
        before = facts.before.data if facts.before else {}
        self.environments = [from_name(name) for name in before.get("environments", ())]

    def ignoring(self) -> Ignoring:
        declared = self._facts.declared
        artifacts = artifact_patterns([name_text(line) for line in declared["artifacts"]])
        wanted = [*declared_patterns(declared, "inputs", "protect").lines, *artifacts.lines]
        wanted += [exactly(name_text(metric["file"])) for metric in declared["metrics"]]
        ignoring = Ignoring(map(name_text, self._record["ignore"]), wanted)
        for folder in self.environments:
            ignoring.add_environment(folder)
        return ignoring
