"""The pages that describe the code agree with it."""

import re
import sys

from supervisor import limits
from support.project import REPOSITORY

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ARCHITECTURE, LIMITS = ((REPOSITORY / "docs" / name).read_text() for name in ("architecture.md", "limits.md"))
UNITS = {"Ki": limits.KIB, "Mi": limits.MIB, "Gi": limits.GIB, "minute": 60, "hour": 3600, "days": 86400, "": 1}


def rows(page):
    return [line[1:-1].split("|") for line in page.splitlines() if line.startswith("| ")]


def test_page_names_the_layers_of_the_import_contract_in_order():
    contract = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"][0]
    section = ARCHITECTURE.partition("## Layers")[2].partition("\n## ")[0]
    named = [re.findall(r"`(\w+)`", row[0]) for row in rows(section)[1:]]
    assert named == [re.findall(r"\w+", layer) for layer in contract["layers"]]


def test_every_path_that_the_page_names_exists():
    paths = re.findall(r"\b(?:supervisor|sandbox|tests|policies)/[\w/]*(?:\.py)?", ARCHITECTURE)
    assert paths and [path for path in paths if not (REPOSITORY / path).exists()] == []


def test_every_maximum_has_a_row_with_its_value():
    unlisted = {name for name in vars(limits) if name.isupper()} - {"KIB", "MIB", "GIB"}
    for _, limit, _, names in rows(LIMITS):
        amounts = re.findall(rf"(\d+(?:,\d\d\d)*) ?({'|'.join(UNITS)})", limit)
        for name in re.findall(r"`(\w+)`", names):
            assert getattr(limits, name) in [int(n.replace(",", "")) * UNITS[unit] for n, unit in amounts], name
            unlisted.discard(name)
    assert unlisted == set(), "give these a row in docs/limits.md"
