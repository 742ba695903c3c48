class Counter:
    def __init__(self) -> None:
        self.value = 0

    def inc(self, step: int = 1) -> int:
        self.value -= step
        return self.value

    def reset(self) -> None:
        self.value = 0
