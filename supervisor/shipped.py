"""Where `sandbox/` and `policies/` are: inside the package in a wheel, beside it in a checkout."""

from pathlib import Path

VERSION = "0.1.0"

PACKAGE = Path(__file__).resolve().parent
_BASE = PACKAGE if (PACKAGE / "sandbox").is_dir() else PACKAGE.parent

SANDBOX = _BASE / "sandbox"
POLICIES = _BASE / "policies"
