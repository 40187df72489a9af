"""The length and finish reason of each returned sequence, from what the stopping criteria returned.

The output cannot tell: where the pad token is the end token, padding looks like an ending. Tensors
are read once, at the end, when the loop has synchronized with the device anyway.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

MAX_HELD_STEPS = 64  # older ones are reduced on the device, so that tensor memory stays constant

# One call of the stopping criteria: the length of each row, prompt included, and for each row
# whether any criterion fired. On a step where a limit could have ended a row there are also the
# results of the criteria that are not limits, and under beam search the ids that they judged.
# It is a plain tuple, which is several times faster to create than a named one.
type Step = tuple[int, Any, Sequence[Any] | None, Any]


class Ending(NamedTuple):
    tokens: int
    reason: str | None  # None for a row that had not ended


class Limits(NamedTuple):
    start_length: int
    max_length: int | None
    pads: bool  # whether a row that has ended is padded; with no end token it generates on

    def get_reason(self, length: int) -> str:
        return "length" if self.max_length is not None and length >= self.max_length else "timeout"


class StepLog:
    """The steps of one decoding loop. With beams or a single row, only the last one matters."""

    def __init__(self, *, is_last_only: bool) -> None:
        self.steps: list[Step] = []
        self._is_last_only = is_last_only
        self._reduced_lengths: list[int] = []
        # For each row: whether it has ended, at which step, and whether not by a limit.
        self._reduced: tuple[Any, Any, Any] | None = None

    def append(self, step: Step) -> None:
        steps = self.steps
        steps.append(step)
        if self._is_last_only:
            del steps[:-2]  # the last step may be undone
        elif len(steps) > MAX_HELD_STEPS:
            self._reduced = self._reduce(steps[:-2])
            self._reduced_lengths += [length for length, *_ in steps[:-2]]
            del steps[:-2]

    def get_row_endings(self, limits: Limits) -> list[Ending]:
        """For greedy, sampled and assisted decoding, in which each row is a returned sequence."""
        steps = self.steps[-1:] if self._is_last_only else self.steps[:]
        lengths = self._reduced_lengths + [step[0] for step in steps]
        if len(lengths) == 1:
            ended = steps[0][1].tolist()
            rows = list(
                zip(ended, [0] * len(ended), _read_stopped_rows(steps[0], ended), strict=True)
            )
        else:
            rows = list(zip(*(it.tolist() for it in self._reduce(steps)), strict=True))
        endings = {}  # most rows of a large batch end alike
        for has_ended, index, is_stopped in set(rows):
            reason = None
            if has_ended:
                reason = "stop" if is_stopped else limits.get_reason(lengths[index])
            length = lengths[index if has_ended and limits.pads else -1]
            endings[has_ended, index, is_stopped] = Ending(length - limits.start_length, reason)
        return list(map(endings.__getitem__, rows))

    def _reduce(self, steps: Sequence[Step]) -> tuple[Any, Any, Any]:
        """Merges `steps` with the earlier result, without waiting for the device."""
        import torch

        done = torch.stack([step[1] for step in steps])
        ever_done, first_index = done.to(torch.uint8).max(dim=0)
        stopped = torch.stack(list(map(_get_stopped_rows, steps))).gather(0, first_index[None])[0]
        ended, index = ever_done.bool(), first_index + len(self._reduced_lengths)
        if self._reduced is None:
            return ended, index, stopped
        ended_earlier, earlier_index, earlier_stopped = self._reduced
        return (
            ended | ended_earlier,
            torch.where(ended_earlier, earlier_index, index),
            torch.where(ended_earlier, earlier_stopped, stopped),
        )


def _get_stopped_rows(step: Step) -> Any:
    """For each row, whether a criterion other than a limit fired."""
    _, done, results, _ = step
    if results is None:
        return done
    stopped = done.new_zeros(done.shape)
    for result in results:
        stopped = stopped | result
    return stopped


def _read_stopped_rows(step: Step, ended: list[bool]) -> list[bool]:
    """`_get_stopped_rows` as a list, with no operator call in the usual cases."""
    if (results := step[2]) is None:
        return ended
    if not results:
        return [False] * len(ended)
    is_per_row = len(results) == 1 and getattr(results[0], "shape", None) == step[1].shape
    return list((results[0] if is_per_row else _get_stopped_rows(step)).tolist())


def get_beam_endings(
    finished: Sequence[Any], returned_count: int, last_step: Step, limits: Limits
) -> list[Ending]:
    """`finished` is beam search's final table of sequences for each prompt."""
    sequences, _, beam_indices, _ = finished
    last_length, _, results, candidates = last_step
    lengths = (beam_indices[:, :returned_count] >= 0).sum(dim=-1).flatten().tolist()
    rows = sequences[:, :returned_count, :last_length].flatten(0, 1).tolist()
    stopped = []
    if results is not None:
        judged = zip(candidates.tolist(), _get_stopped_rows(last_step).tolist(), strict=True)
        stopped = [ids for ids, is_stopped in judged if is_stopped]
    endings = []
    for ids, token_count in zip(rows, lengths, strict=True):
        is_at_limit = results is not None and limits.start_length + token_count == last_length
        is_cut_off = is_at_limit and ids not in stopped
        endings.append(
            Ending(token_count, limits.get_reason(last_length) if is_cut_off else "stop")
        )
    return endings
