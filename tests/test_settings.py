import os
import runpy
import sys

import pytest

from supervisor.errors import UsageError
from supervisor.settings import Settings, load_settings


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for name in [name for name in os.environ if name.upper().startswith("SUPERVISOR_")]:
        monkeypatch.delenv(name)


def test_variable_is_read_in_any_case_and_an_empty_one_is_unset(monkeypatch):
    for name, value in {"supervisor_max_runs": "3", "SUPERVISOR_HOME": "", "SUPERVISOR_RUN": "not a setting"}.items():
        monkeypatch.setenv(name, value)
    assert load_settings().model_dump() == Settings(max_runs=3).model_dump()


@pytest.mark.parametrize(
    ("name", "value", "problem"),
    [
        ("SUPERVISOR_MAX_RUNS", "0", "Input should be greater than or equal to 1"),
        ("SUPERVISOR_LOCK_DIR", "locks", "every user must mean the same folder, so give its whole path"),
    ],
)
def test_error_names_the_variable_and_its_value(monkeypatch, name, value, problem):
    monkeypatch.setenv(name, value)
    with pytest.raises(UsageError) as raised:
        load_settings()
    assert str(raised.value) == f"{name}={value}: {problem}. Correct it or unset it."


def test_pydantic_settings_is_not_imported_if_no_variable_is_set(monkeypatch):
    monkeypatch.setitem(sys.modules, "pydantic_settings", None)
    monkeypatch.delitem(sys.modules, "supervisor.settings")
    assert runpy.run_module("supervisor.settings")["load_settings"]().dashboard is True
