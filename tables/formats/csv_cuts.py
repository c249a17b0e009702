"""Finding where CSV records begin, when a quoted field may hold line breaks.

Whether a line break ends a record depends on every byte before it, and counting quotes is not
enough: the quote in `5" nail` opens nothing. So each range of a file is run through the parser's
automaton from every state at once. Chaining those results, a prefix scan, gives each range the
state that it really starts in.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ...core.cpu.jit import Bytes, Bytes2, Ints, Out, inline, kernel
from .chunks import BlankRows

RECORD_START, _FIELD_START, _UNQUOTED, QUOTED, _AFTER_QUOTE = _STATES = range(5)


class Dialect(NamedTuple):
    """How the fields of a CSV file are separated."""

    delimiter: str
    #: Whether spaces may come before a field's opening quote.
    is_padded: bool = False

    @property
    def is_aligned(self) -> bool:
        """Whether any run of spaces and tabs separates two fields."""
        return self.is_padded and self.delimiter == " "


class Scan(NamedTuple):
    """What a range of bytes does to the automaton, for each state that it might start in.

    That is the state in which it ends, and the offset of its first record. An offset is -1 if no
    record begins in the range or at its end.
    """

    end_states: tuple[int, ...]
    first_starts: tuple[int, ...]


@functools.cache
def _transitions(dialect: Dialect) -> Bytes2:
    """Return the next state, by byte and state, as in Arrow's parser."""
    table = np.full((256, 8), _UNQUOTED, np.uint8)
    table[ord(dialect.delimiter)] = _FIELD_START
    if dialect.is_padded:
        table[ord(" "), [RECORD_START, _FIELD_START]] = _FIELD_START
    if dialect.is_aligned:
        table[ord("\t")] = _FIELD_START
    table[[ord("\n"), ord("\r")]] = RECORD_START
    table[:, QUOTED] = QUOTED
    table[ord('"'), [RECORD_START, _FIELD_START, _AFTER_QUOTE]] = QUOTED
    table[ord('"'), QUOTED] = _AFTER_QUOTE
    return table


def scan(data: bytes, dialect: Dialect) -> Scan:
    if b'"' not in data:  # Only a quote makes one line bear on the next.
        data = data[: data.find(b"\n") + 1] + data[data.rfind(b"\n") + 1 :]
    ends, firsts = np.arange(len(_STATES)), np.empty(len(_STATES), np.int64)
    _scan(np.frombuffer(data, np.uint8), _transitions(dialect), ends, firsts)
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
    data: bytes | memoryview, dialect: Dialect, *, first: bool = False
) -> tuple[int, int]:
    """Return the length of the complete records at the start of `data`, and its end state.

    With `first`, stop after one record. Also stop, as still `QUOTED`, at a quoted field that has a
    line break and goes on after its closing quote: two stray quotes have swallowed rows there.
    """
    return _walk(np.frombuffer(data, np.uint8), _transitions(dialect), first)


def drop_blanks(data: bytes, dialect: Dialect, *, keeps_rows: bool) -> tuple[bytes, BlankRows]:
    """Take out padding, lines of spaces and, unless `keeps_rows`, lines of bare delimiters.

    Count the last too. If there is nothing to take out, `data` itself comes back.
    """
    raw, delimiter = np.frombuffer(data, np.uint8), ord(dialect.delimiter)
    if dialect.is_aligned:
        out = np.empty(len(raw), np.uint8)
        return out[: _close_gaps(raw, _transitions(dialect), out)].tobytes(), BlankRows()
    if not dialect.is_padded and not _may_have_blanks(raw, delimiter):
        return data, BlankRows()
    out = np.empty(len(raw), np.uint8)
    length, *counts = _drop_blanks(raw, _transitions(dialect), delimiter, keeps_rows, out)
    return data if length == len(data) else out[:length].tobytes(), BlankRows(*counts)


@inline
def _is_filler(byte: int, delimiter: int) -> bool:
    return (byte == delimiter) | (byte <= 32) | (byte == 34)


@kernel
def _may_have_blanks(data: Bytes, delimiter: int) -> bool:
    """Whether a line begins as a blank one would. This loop vectorises, unlike the automaton."""
    may_have = len(data) > 0 and _is_filler(data[0], delimiter)
    for i in range(len(data) - 2):
        ends_line, byte = (data[i] == 10) | (data[i] == 13), data[i + 1]
        is_filler = _is_filler(byte, delimiter) & _is_filler(data[i + 2], delimiter)
        may_have |= ends_line & is_filler & (byte != 10) & (byte != 13)
    return may_have or (len(data) > 0 and data[-1] != 10 and _is_filler(data[-1], delimiter))


@kernel
def _drop_blanks(
    data: Bytes, transitions: Bytes2, delimiter: int, keeps_rows: bool, out: Out[Bytes]
) -> tuple[int, int, int]:
    """Write `data` less its blank lines. Return the length, and the counts of `BlankRows`."""
    state, length, first, n_rows, n_inner = np.uint8(RECORD_START), 0, 0, 0, 0
    has_value, has_fields = False, False
    for i in range(len(data) + 1):
        byte = data[i] if i < len(data) else np.uint8(10)
        was_quoted, state = state >= QUOTED, transitions[byte, state]
        if state == RECORD_START:
            if length > first and not has_value and not (has_fields and keeps_rows):
                length, n_rows = first, n_rows + has_fields
            n_inner = n_rows if has_value else n_inner
            has_value, has_fields = False, False
        elif byte == delimiter and state == _FIELD_START:
            has_fields = True
        elif state == _FIELD_START:
            continue
        else:
            has_value |= ((byte > 32) & (byte != 34)) | (was_quoted & (state == QUOTED))
        if i < len(data):
            out[length] = byte
            length += 1
        if state == RECORD_START:
            first = length
    return length, n_rows, n_inner


@kernel
def _close_gaps(data: Bytes, transitions: Bytes2, out: Out[Bytes]) -> int:
    """Write aligned `data` with one space between fields, and none around. Return the length."""
    state, length, has_field = np.uint8(RECORD_START), 0, False
    for byte in data:
        is_after_gap, state = state == _FIELD_START, transitions[byte, state]
        if state != _FIELD_START:
            out[length] = 32
            length += is_after_gap & has_field & (state != RECORD_START)
            out[length] = byte
            length, has_field = length + 1, state != RECORD_START
    return length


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
