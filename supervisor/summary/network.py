"""Where a run went on the network, and what it said to models."""

import shlex
from collections import Counter
from collections.abc import Iterator
from urllib.parse import urlsplit

from .. import text
from ..journal.values import Json, name_text
from ..outcome.facts import Facts
from ..policy.hosts import LOCALHOST
from .rows import Row

MOST_SHOWN = 3
BY_PROXY = 'and have the program use $HTTPS_PROXY. One that cannot, such as ssh, needs network.mode = "open"'


def rows(facts: Facts) -> Iterator[Row]:
    totals = facts.totals
    if totals.reached or totals.refused:
        refused = totals.refused and f"{totals.refused.total():,} refused"
        reached = totals.reached and f"{text.count(totals.reached.total(), 'request')} to {_places(totals.reached)}"
        yield "network", "; ".join(part for part in (reached, refused) if part)
    models = facts.sandbox and facts.sandbox.data.get("models")
    served = {urlsplit(model["url"]).hostname for model in models or ()}
    latest = list(totals.refusals.items())[::-1]
    yield from (("refused", _refusal(place, data, served)) for place, data in latest[:MOST_SHOWN])
    if len(latest) > MOST_SHOWN:
        yield "refused", f"and {len(latest) - MOST_SHOWN:,} more; show --json lists them"
    yield from _models(facts)


def _places(counted: Counter[str]) -> str:
    return text.some([text.shorten(name, 60) for name, _ in counted.most_common()])


def _refusal(place: str, data: Json, served: set[str]) -> str:
    why = text.shorten(name_text(data.get("why") or "was refused"), 200)
    if data.get("via") == "gateway":
        return f"a call to {place}: {why}"
    if data["host"] in served and data.get("via") == "tunnel":
        return f"{place} {why}. Model calls go there through the gateway, and need no entry"
    fix = f". Allow it with --allow-host {shlex.quote(name_text(data['allow']))}" if data.get("allow") else ""
    if data.get("via") == "direct" and not name_text(data.get("allow") or "").startswith(LOCALHOST):
        fix = f"{fix or '. Allow the name with --allow-host NAME'}, {BY_PROXY}"
    return f"{text.shorten(place, 80)} {why}{fix}"


def _models(facts: Facts) -> Iterator[Row]:
    totals, started = facts.totals, facts.sandbox.data if facts.sandbox else {}
    if not (totals.models or started.get("models") or (started.get("models") == [] and totals.unobserved)):
        return
    if totals.models:
        troubles = [f"{n:,} {ended.replace('-', ' ')}" for ended, n in totals.endings.items() if ended != "complete"]
        lacking = f" ({text.count(totals.uncounted, 'call')} gave no count)" if totals.uncounted else ""
        calls = ", ".join([f"{text.count(totals.models.total(), 'call')} to {_places(totals.models)}", *troubles])
        yield "models", f"{calls}; {totals.input_tokens:,} tokens in, {totals.output_tokens:,} out{lacking}"
    else:
        yield "models", "no call is on record" if facts.cut_short else "no call went through the gateway"
    if totals.unobserved:
        went = f"{text.count(totals.unobserved.total(), 'connection')} went round the gateway"
        yield "gap", f"unobserved: {went}, to {_places(totals.unobserved)}"
    elif facts.cut_short:
        yield "gap", "unobserved: the record broke off, so the agent's last connections may be missing"
    elif facts.connections_unknown:
        yield "gap", "unobserved: connections were not traced, so any may have gone round the gateway"
