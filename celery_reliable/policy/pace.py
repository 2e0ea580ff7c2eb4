"""How far a worker claims ahead. Times are from a monotonic clock."""

import math
from collections import defaultdict, deque

#: Seconds over which a worker's rate is measured, and the work for which it claims ahead.
WINDOW, HORIZON = 0.1, 0.05
#: Seconds within which a claim that was made ahead starts, or is given back.
LIFE = 0.5
#: A task is short once its last few bodies have each succeeded within this many seconds.
SHORT, STREAK = 0.05, 3
#: After a body of more seconds, a commit costs little. So its slot waits for that, and no success
#: is logged of a job that was cancelled or taken over meanwhile.
LONG = 0.5
#: While claims are in stock, seconds between commits that no slot waits for.
LINGER = 0.01
#: Seconds that a finish which frees a place waits for those of short jobs that are under way.
GATHER = 0.005


class Pace:
    def __init__(self) -> None:
        self.starts: deque[float] = deque()
        self.latest = -math.inf
        self.streaks: dict[str, int] = defaultdict(int)

    def started(self, now: float) -> None:
        self.starts.append(now)
        self.latest = max(self.latest, now)
        while self.starts and self.starts[0] < self.latest - WINDOW:
            self.starts.popleft()

    def ended(self, task: str, seconds: float, *, succeeded: bool) -> None:
        self.streaks[task] = self.streaks[task] + 1 if succeeded and seconds < SHORT else 0

    def is_short(self, task: str) -> bool:
        return self.streaks.get(task, 0) >= STREAK

    def allowance(self, now: float) -> int:
        """At the present rate, so many claims will all have started within `HORIZON`."""
        return int(len(self.starts) * HORIZON / WINDOW) if now - self.latest < WINDOW else 0
