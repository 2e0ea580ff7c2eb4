"""How far a worker claims ahead. Times are from a monotonic clock."""

from collections import defaultdict, deque

#: A worker has no more claims ahead than it has started jobs in this many seconds.
WINDOW = 0.1
#: Seconds within which a claim that was made ahead starts, or is given back.
LIFE = 0.5
#: A task is short once its last few bodies have each succeeded within this many seconds.
SHORT, STREAK = 0.05, 3
#: Seconds for which a finish that nobody waits for may wait for others to join it.
LINGER = 0.01


class Pace:
    def __init__(self) -> None:
        self.starts: deque[float] = deque()
        self.streaks: dict[str, int] = defaultdict(int)

    def started(self, now: float) -> None:
        self.starts.append(now)
        self.allowance(now)

    def ended(self, task: str, seconds: float, *, succeeded: bool) -> None:
        self.streaks[task] = self.streaks[task] + 1 if succeeded and seconds < SHORT else 0

    def is_short(self, task: str) -> bool:
        return self.streaks.get(task, 0) >= STREAK

    def allowance(self, now: float) -> int:
        """At the present rate, so many claims will all have started within `WINDOW`."""
        while self.starts and self.starts[0] < now - WINDOW:
            self.starts.popleft()
        return len(self.starts)

    def spare_time(self, stock: int, commit: float, now: float) -> float:
        """How long the next commit can be put off, before `stock` claims would run out."""
        lasts = stock * WINDOW / max(self.allowance(now), 1)
        return min(max(lasts - 1.5 * commit, 0), LINGER)
