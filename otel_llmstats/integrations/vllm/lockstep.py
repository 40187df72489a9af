"""Tracks the requests that get exactly one token in every step, with no work for each token.

They share one list of step timestamps, and each knows only the step at which it joined. A request
that misses a step leaves, with the timestamps that it had until then.
"""

from array import array
from collections.abc import Sequence
from typing import Any, Protocol


class Member(Protocol):
    timestamps_ns: Any  # an array, to which a slice is copied without touching any object
    first_shared_step: int | None  # the first step whose timestamp is not in `timestamps_ns`


class LockstepBatch:
    def __init__(self) -> None:
        self.members: dict[str, Member] = {}  # by sequence id
        self.step_count = 0  # including the open step
        self._steps_ns = array("q")  # the last `len(self._steps_ns)` of those steps
        self._unseen_count = 0  # members that have had no output in the open step
        self._slices: list[Sequence[Any]] = []  # its outputs, while some member is unseen

    def split_outputs(self, outputs: Sequence[Any], step_ns: int) -> tuple[list[Any], list[str]]:
        """Takes one slice of a step.

        Returns the outputs that are not one token for a member, and the ids of the members that
        left because they missed the previous step.
        """
        members, departed = self.members, []
        if not self._steps_ns or self._steps_ns[-1] != step_ns:
            departed = self.close_step()
            self._steps_ns.append(step_ns)
            self.step_count += 1
            self._unseen_count = len(members)
        others = [
            it for it in outputs if len(it.new_token_ids) != 1 or it.request_id not in members
        ]
        self._unseen_count -= len(outputs) - len(others)
        if self._unseen_count:
            self._slices.append(outputs)
        else:
            self._slices.clear()
        return others, departed

    def close_step(self) -> list[str]:
        """Removes the members that the open step left out, and returns their ids."""
        departed = []
        if self._unseen_count:
            seen = {output.request_id for outputs in self._slices for output in outputs}
            departed = [it for it in self.members if it not in seen]
            for sequence_id in departed:
                self.remove(sequence_id, is_in_open_step=False)
        self._unseen_count = 0
        self._slices.clear()
        return departed

    def add(self, sequence_id: str, member: Member) -> None:
        """The member already has the open step's timestamp."""
        member.first_shared_step = self.step_count
        self.members[sequence_id] = member

    def remove(self, sequence_id: str, *, is_in_open_step: bool | None = None) -> None:
        """Gives the member its timestamps. Without `is_in_open_step`, the outputs are searched."""
        if (member := self.members.pop(sequence_id, None)) is None:
            return
        if is_in_open_step is None:
            is_in_open_step = not self._unseen_count or any(
                output.request_id == sequence_id for outputs in self._slices for output in outputs
            )
        if not is_in_open_step:
            self._unseen_count -= 1
        # Cleared first, so that a concurrent reader of the token count can only undercount.
        first_step, member.first_shared_step = member.first_shared_step, None
        assert first_step is not None
        start = first_step - self.step_count + len(self._steps_ns)
        member.timestamps_ns += self._steps_ns[start : None if is_in_open_step else -1]

    def trim(self) -> None:
        """Discards the timestamps that no member needs."""
        steps = (member.first_shared_step or 0 for member in self.members.values())
        needed_count = self.step_count - min(steps, default=self.step_count)
        del self._steps_ns[: -max(1, needed_count)]
