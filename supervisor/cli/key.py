from ..home import Home
from .shared import JsonOption, settings, write, write_json


def key(json: JsonOption = False) -> None:
    """Print the public key with which others verify your runs.

    \b
    Example:
      supervisor key > nightly.pem
    """
    from ..verdict import keys

    public = keys.own_key(Home(settings().home)).public_key()
    if json:
        write_json({"keyid": keys.key_id(public), "pem": keys.to_pem(public)})
    else:
        write(keys.to_pem(public))
