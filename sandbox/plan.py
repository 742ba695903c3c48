"""What the host asks for, as it arrives in the first message: a list of KEY=VALUE fields."""


class Plan:
    def __init__(self, fields: list[bytes]) -> None:
        values: dict[bytes, list[bytes]] = {}
        for field in fields:
            key, _, value = field.partition(b"=")
            values.setdefault(key, []).append(value)

        self.argv = values[b"argv"]
        self.program = values[b"program"][0]
        self.env = dict(entry.split(b"=", 1) for entry in values.get(b"env", []))
        self.workspace = values[b"workspace"][0]
        self.trace = values[b"trace"] == [b"1"]
        self.reads = values[b"reads"] == [b"1"]
        self.contained = values[b"contained"] == [b"1"]  # By namespaces or a container.
        self.umask = int(values[b"umask"][0])
        self.landlock_abi = int(values[b"landlock_abi"][0])
        self.most_processes, self.processes_ceiling = map(int, values.get(b"processes", [0, 0]))
        self.grants = {
            access: values.get(access.encode(), [])
            for access in ("list", "read", "write", "scratch", "device", "socket")
        }

        self.events = int(values[b"events"][0])
        self.bell = int(values[b"bell"][0])
        self.holds = [int(fd) for fd in values.get(b"hold", [])]
        self.terminal = int(values[b"terminal"][0]) if b"terminal" in values else None
        self.foreground = values[b"foreground"] == [b"1"]
