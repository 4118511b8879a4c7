"""Prints each figure beside the yardstick and its target, and remembers the misses."""


class Figures:
    def __init__(self) -> None:
        self.yardstick_per_s = 0.0
        self.missed: list[str] = []

    def rate(self, label: str, records: int, cpu_s: float, least_ratio: float | None = None) -> None:
        ratio = records / cpu_s / self.yardstick_per_s
        shown = f"{records / cpu_s / 1e3:7.0f} k/CPU-s {ratio:6.2f}x"
        self._print(label, shown, f">= {least_ratio}x" if least_ratio else "", ratio >= (least_ratio or 0))

    def at_most(self, label: str, value: float, limit: float) -> None:
        self._print(label, f"{value:10.2f}", f"<= {limit}", value <= limit)

    def at_least(self, label: str, value: float, limit: float) -> None:
        self._print(label, f"{value:10.2f}", f">= {limit}", value >= limit)

    def _print(self, label: str, shown: str, target: str, met: bool) -> None:
        if not met:
            self.missed.append(label.strip())
        print(f"{label:<56}{shown:<26}{target:<10}{'' if met else 'MISSED'}".rstrip(), flush=True)
