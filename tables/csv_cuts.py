"""Finding where CSV records begin, when a quoted field may hold line breaks.

Whether a line break ends a record depends on every byte before it, and counting quotes is not
enough: the quote in `5" nail` opens nothing. So each range of a file is run through the parser's
automaton from every state at once. Chaining those results, a prefix scan, gives each range the
state that it really starts in.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ..core.jit import Bytes, Bytes2, Ints, Out, kernel

RECORD_START, _FIELD_START, _UNQUOTED, QUOTED, _AFTER_QUOTE = _STATES = range(5)


@dataclass(frozen=True)
class Scan:
    """For each state that a range might start in: how it ends, and where records begin in it.

    Offsets are -1 if no record begins in the range or at its end.
    """

    end_states: tuple[int, ...]
    first_starts: tuple[int, ...]


@functools.cache
def _transitions(delimiter: str) -> Bytes2:
    """Return the next state, by byte and state, as in Arrow's parser."""
    table = np.full((256, 8), _UNQUOTED, np.uint8)
    table[ord(delimiter)] = _FIELD_START
    table[[ord("\n"), ord("\r")]] = RECORD_START
    table[:, QUOTED] = QUOTED
    table[ord('"'), [RECORD_START, _FIELD_START, _AFTER_QUOTE]] = QUOTED
    table[ord('"'), QUOTED] = _AFTER_QUOTE
    return table


def scan(data: bytes | pa.Buffer, delimiter: str) -> Scan:
    ends, firsts = np.arange(len(_STATES)), np.empty(len(_STATES), np.int64)
    _scan(np.frombuffer(data, np.uint8), _transitions(delimiter), ends, firsts)
    return Scan(tuple(ends.tolist()), tuple(firsts.tolist()))


def find_cuts(range_starts: Sequence[int], scans: Iterable[Scan], size: int) -> list[int]:
    """Return the offsets between which whole records lie. The first range starts a record."""
    cuts, state = {size}, RECORD_START
    for start, result in zip(range_starts, scans, strict=True):
        if result.first_starts[state] >= 0:
            cuts.add(start + result.first_starts[state])
        state = result.end_states[state]
    return sorted(cuts)


def whole_records(
    data: bytes | pa.Buffer, delimiter: str, *, first: bool = False
) -> tuple[int, int]:
    """For data that starts a record, return the length of its complete records and its end state.

    With `first`, stop after one record. Also stop, as still `QUOTED`, at a quoted field that has a
    line break and goes on after its closing quote: two stray quotes have swallowed rows there.
    """
    return _walk(np.frombuffer(data, np.uint8), _transitions(delimiter), first)


@kernel
def _scan(data: Bytes, transitions: Bytes2, ends: Out[Ints], firsts: Out[Ints]) -> None:
    for start_state in range(len(firsts)):
        state, offset = start_state, 0
        while state != RECORD_START and offset < len(data):
            state = transitions[data[offset], state]
            offset += 1
        firsts[start_state] = offset if state == RECORD_START else -1
    # Five independent chains of loads take little longer than one.
    a, b, c, d, e = np.uint8(0), np.uint8(1), np.uint8(2), np.uint8(3), np.uint8(4)
    for i in range(len(data)):
        row = transitions[data[i]]
        a, b, c, d, e = row[a], row[b], row[c], row[d], row[e]
    ends[0], ends[1], ends[2], ends[3], ends[4] = a, b, c, d, e


@kernel
def _walk(data: Bytes, transitions: Bytes2, first: bool) -> tuple[int, int]:
    state, length, has_break = np.uint8(RECORD_START), 0, False
    for i in range(len(data)):
        state = transitions[data[i], state]
        if state == _UNQUOTED and has_break:
            return length, QUOTED
        is_break = (data[i] == 10) | (data[i] == 13)
        has_break = (has_break | is_break) & (state > _FIELD_START)
        if state == RECORD_START:
            length = i + 1
            if first:
                break
    return length, int(state)
