"""A pytest plugin, for pytest 7 and later, with or without xdist. PYTEST_DONT_REWRITE"""

from __future__ import annotations

import contextlib
import os

import pytest
from _pytest import runner, skipping

from . import reporting, tampering
from .for_unittest import is_marked
from .reporting import Report, own

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Generator
    from typing import Any

    Wrapper = Generator[None, Any, None]

SESSION = "supervisor_session"


@pytest.hookimpl(hookwrapper=True)
def pytest_load_initial_conftests() -> Wrapper:
    outcome = yield
    conftest = getattr(outcome.excinfo[1], "path", None) if outcome.excinfo else None
    if conftest and not reporting.is_nested():
        report = Report("pytest")
        report.say("module", file=own(conftest) or str(conftest), outcome="failed")
        report.say("finish", status=4)
        report.close()


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: Any) -> None:
    session = getattr(config, "workerinput", {}).get(SESSION)
    if session or not reporting.is_nested():
        if reporting.COLLECT_ONLY:
            config.option.collectonly = True
        if reporting.COLLECT_ONLY or reporting.ONLY is not None:
            config.option.maxfail = 0
            config.option.continue_on_collection_errors = True
        config.pluginmanager.register(_Counting(config, session))


def _marked(item: Any) -> bool:
    """Whether collection alone shows that the test will be skipped, or is expected to fail."""
    with contextlib.suppress(Exception, pytest.fail.Exception):
        if skipping.evaluate_skip_marks(item) or skipping.evaluate_xfail_marks(item):
            return True
    owner = getattr(item, "cls", None)
    return owner is not None and is_marked(owner, getattr(owner, item.name, None))


def _code_of(item: Any) -> Any:
    function = tampering.function_behind(vars(item).get("_obj"))
    return function and function.__code__


class _Counting:
    def __init__(self, config: Any, session: str | None) -> None:
        self._config = config
        self._is_worker = session is not None
        self._report = Report("pytest", session)
        self._collected: dict[int, tuple[str, Any]] = {}
        self._canaries: list[Any] = []
        self._has_unittests = False

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[SESSION] = self._report.session

    def pytest_plugin_registered(self, plugin: Any, manager: Any) -> None:
        for hook in manager.get_hookcallers(plugin) or ():
            for implementation in hook.get_hookimpls():
                self._report.meddling("hook", tampering.home_of(implementation.function), hook.name)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self, collector: Any) -> Wrapper:
        outcome = yield
        if outcome.excinfo is None and (collector.nodeid or outcome.get_result().failed):
            found = outcome.get_result()
            if isinstance(collector, pytest.File) or not found.passed:
                origin = own(found.longrepr[0]) if isinstance(found.longrepr, tuple) else ""
                file = own(collector.path) or collector.nodeid or "."
                self._report.say("module", file=file, outcome=found.outcome, origin=origin)

    def pytest_itemcollected(self, item: Any) -> None:
        # From the workspace and not from pytest's root, which a new pytest.ini would move.
        start, _, rest = item.nodeid.partition("::")
        name = f"{own(item.path) or start}::{reporting.without_workspace(rest)}"
        self._collected[id(item)] = (name, _code_of(item))
        self._has_unittests |= hasattr(getattr(item, "cls", None), "assertEqual")
        if not self._canaries:
            self._canaries.append(self._canary(item.getparent(pytest.Module) or item.session))

    def _canary(self, parent: Any) -> Any:
        """A test like any other but for three things: it is in no list, and has no fixtures and no marks."""
        name = "test_" + reporting.random_name()
        source = f"def {name}():\n    assert {os.urandom(1)[0]} < 0\n"
        # Rewritten assertions outlive `python -O`; plain ones do not.
        optimize = -1 if self._config.getoption("assertmode") == "plain" else 0
        scope: dict[str, Any] = {"__name__": name}
        exec(compile(source, str(parent.path), "exec", optimize=optimize), scope)
        canary: Any = pytest.Function.from_parent(parent, name=name, callobj=scope[name])
        del canary.fixturenames[:]
        canary.iter_markers_with_node = lambda name=None: iter(())
        return canary

    def _name(self, item: Any) -> str:
        return self._collected.get(id(item), (item.nodeid,))[0]

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        if reporting.ONLY is not None:
            self._announce(items)
            items[:] = [item for item in items if self._name(item) in reporting.ONLY]

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: Any) -> None:
        self._announce(session.items)

    def _announce(self, items: list[Any]) -> None:
        for item in items:
            # A doctest's module is the code under test, and not a test file.
            in_source = type(item).__name__ == "DoctestItem" and str(item.path).endswith(".py")
            is_test = isinstance(item, pytest.Function) or type(item).__name__ == "DoctestItem"
            file = own(item.path) if is_test and not in_source else ""
            self._report.say("test", key=item.nodeid, id=self._name(item), file=file, marked=_marked(item))

    def pytest_runtest_call(self, item: Any) -> None:
        name, was = self._collected.get(id(item), ("", None))
        code = _code_of(item)
        if was and code and code is not was:
            self._report.meddling("patch", reporting.foreign(code.co_filename), name)
        self._report.meddling("patch", tampering.home_of(vars(item).get("runtest")), name)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, call: Any) -> Wrapper:
        outcome = yield
        if call.excinfo and outcome.excinfo is None:
            # Attributes of a report travel with it from a worker.
            outcome.get_result().supervisor_origin = reporting.raised_in(call.excinfo.tb)
            outcome.get_result().supervisor_lacking = call.excinfo.errisinstance(ImportError)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: Any) -> None:
        if self._is_worker or (report.passed and report.when != "call"):
            return
        note = report.longrepr[2][:200] if isinstance(report.longrepr, tuple) else ""
        if report.failed and (report.when == "setup" or getattr(report, "supervisor_lacking", False)):
            note = "setup"
        origin = getattr(report, "supervisor_origin", "")
        self._report.say("result", key=report.nodeid, outcome=report.outcome, origin=origin, note=note)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtestloop(self, session: Any) -> Wrapper:
        outcome = yield
        tampering.report_patches(self._report)
        ended_well = outcome.excinfo is None or isinstance(outcome.excinfo[1], session.Failed)
        if ended_well and self._canaries and not self._config.option.collectonly:
            failed = _fails(self._canaries[0]) and (not self._has_unittests or tampering.unittest_canaries_fail())
            self._report.say("canary", failed=failed)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: Any) -> Wrapper:
        yield
        self._report.say("finish", status=int(session.exitstatus))
        if reporting.COLLECT_ONLY or reporting.ONLY is not None:
            session.exitstatus = 0  # So that the rest of the command runs too.

    def pytest_unconfigure(self) -> None:
        self._report.close()


def _fails(canary: Any) -> bool:
    try:
        calls = [report for report in runner.runtestprotocol(canary, log=False) if report.when == "call"]
        if calls:
            return bool(calls[0].failed)
        canary.runtest()  # One of the project's hooks turned it away.
    except Exception:
        return True
    return False
