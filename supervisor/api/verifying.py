"""`verify`."""

import os
from pathlib import Path

from ..home import Home
from ..replay.finding import find_run
from ..settings import load_settings
from ..verdict import verify as verifying
from ..verdict.verify import Verified

Text = str | os.PathLike[str]


def verify(run: Text = "last", *, key: Text | bytes | None = None, require: str | None = None) -> Verified:
    """Return the record only if it is authentic, and has the outcome that `require` names.

    `key` is the signer's public key, as a PEM file or its text; by default, the local key. Raises `Altered`,
    `CannotDecide` or `RequirementNotMet`.
    """
    wanted = require and verifying.parse_requirement(require)
    home = Home(load_settings().home)
    if isinstance(key, str) and "BEGIN PUBLIC KEY" in key:
        key = key.encode()
    trusted = verifying.trusted_key(key if key is None or isinstance(key, bytes) else Path(key), home)
    verified = verifying.verify(find_run(run, home), trusted)
    if wanted:
        verifying.require(verified, wanted)
    return verified
