"""What it means for a job that its whole worker went silent. Nobody saw which job was to blame."""

from typing import NamedTuple

#: A job that has been through this many deaths runs apart from all others that have.
APART_AFTER = 2


class Death(NamedTuple):
    #: How many the job has been through, with this one.
    number: int
    #: Its claim was made ahead, and nothing shows that it started.
    maybe_unstarted: bool
    #: Its worker stops the body when it loses touch with the ledger, and so may well be alive.
    stopped_if_cut_off: bool
    #: The job has one attempt, and so would rather give up than run twice.
    at_most_once: bool

    @property
    def is_charged(self) -> bool:
        """All but the first are, so that a job which kills its workers comes to an end."""
        is_excused = self.maybe_unstarted or self.stopped_if_cut_off
        return self.number > 1 or self.at_most_once or not is_excused

    @property
    def may_earn_run_apart(self) -> bool:
        """If it has no attempt left. Only such a run tells the guilty job from its neighbours."""
        return self.number <= APART_AFTER and not self.at_most_once
