"""Name the resources and requests of `holds --json` for people, in the terminal and on the dashboard."""

from .. import text
from ..journal.values import Json


def resource_name(row: Json) -> str:
    if not (gpu := row["gpu"]):
        return str(row["resource"])
    return f"GPU {gpu['index']}" + ("" if gpu["slice"] is None else f":{gpu['slice']}")


def describe_wants(waiter: Json, rows: list[Json]) -> str:
    names = {row["resource"]: resource_name(row) for row in rows}
    gpus = {row["resource"] for row in rows if row["gpu"] and row["resource"]}
    share = f"{text.size(waiter['gpu_memory'])} of " if waiter["gpu_memory"] else ""
    wants = [share * (resource in gpus) + names.get(resource, resource) for resource in waiter["named"]]
    if waiter["count"]:
        wants.append(share + text.count(waiter["count"], "GPU"))
        if gpus - {*waiter["among"], *waiter["named"]}:
            wants[-1] += f" (it can use only {text.join_first([names.get(r, r) for r in waiter['among']], 8)})"
    return ", ".join(wants)
