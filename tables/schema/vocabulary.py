"""A column's categories, from the counts of its spellings."""

from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from ...core.errors import DataError
from .identity import name_spellings
from .kinds import FEW_WORDS, ColumnStats, Kind, advise_missing
from .label_stats import LabelStats
from .schema import Column, Feature

#: More distinct numbers than this, beside few words, are quantities rather than codes.
_FEW_NUMBERS = 10
_NUMBER, _FRACTION = r"^[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?$", r"[.,]\d*[1-9]"


def make_feature(column: Column, label_stats: LabelStats, stats: Sequence[ColumnStats]) -> Feature:
    """Return a column as a feature. Its vocabulary has the most frequent categories first."""
    if not column.kind.is_categorical:
        return Feature(column.name, column.kind, shape=stats[0].shape if stats else ())
    counts = _count_spellings(column.name, label_stats)
    counts = counts.append_column("name", name_spellings(counts["value"].combine_chunks()))
    totals = counts.group_by("name", use_threads=False).aggregate([("count", "sum")])
    ordered = totals.sort_by([("count_sum", "descending"), ("name", "ascending")])
    vocabulary = ordered["name"].combine_chunks()
    respelled = counts["name"].filter(pc.not_equal(counts["name"], counts["value"]))
    others = counts.filter(pc.is_in(counts["name"], respelled.combine_chunks()))
    others = others.sort_by([("count", "descending"), ("value", "ascending")])
    codes = pc.index_in(others["name"], vocabulary).to_pylist()
    spellings = dict(zip(others["value"].to_pylist(), codes, strict=True))
    return Feature(column.name, column.kind, vocabulary, spellings=spellings)


def _count_spellings(name: str, label_stats: LabelStats) -> pa.Table:
    """Return a column's spellings with their counts.

    Among codes such as US, NA is one too if the column has another way to leave a value out.
    """
    (parcel,) = label_stats.counts[name]
    counts, n_na = parcel.table, label_stats.blanks[name, "NA"]
    if n_na and 0 < (pc.sum(counts["count"]).as_py() or 0) < label_stats.n_rows - n_na:
        is_code = pc.match_substring_regex(counts["value"], r"^\s*[A-Z]{2,4}\s*$")
        if pc.mean(is_code).as_py() > 0.9:
            return pa.concat_tables([counts, pa.table([["NA"], [n_na]], schema=counts.schema)])
    return counts


def refuse_quantities(feature: Feature, stats: Sequence[ColumnStats]) -> None:
    """Refuse text that was not declared categorical, and seems to be numbers that failed to parse.

    Whole numbers that are typed as text are codes, unless their only words are such as "?".
    """
    if feature.kind is not Kind.TEXT or feature.vocabulary is None:
        return
    is_number = pc.match_substring_regex(feature.vocabulary, _NUMBER)
    numbers, words = (feature.vocabulary.filter(mask) for mask in (is_number, pc.invert(is_number)))
    if len(numbers) <= _FEW_NUMBERS or len(words) > FEW_WORDS:
        return
    if any(seen.value.startswith("dictionary") for seen in stats if seen.row is None):
        return
    name, strays = feature.name, words.to_pylist()
    is_raw_text = any(seen.kind is Kind.NUMBER for seen in stats)
    has_fractions = pc.mean(pc.match_substring_regex(numbers, _FRACTION)).as_py() > 0.5
    if is_raw_text or has_fractions or (strays and not any(map(str.isalnum, "".join(strays)))):
        problem = f"beside the word {strays[0][:60]!r}" if strays else "but its type is text"
        raise DataError(
            f"{stats[0].source}, column {name!r}: it has numbers such as "
            f"{numbers[0].as_py()[:60]!r}, {problem}; make it a column of numbers, or read it as "
            f"categories with categorical=[{name!r}] (--categorical)"
            + (advise_missing(strays[0][:60]) if strays and is_raw_text else "")
        )


def share_vocabulary(features: Sequence[Feature], names: Sequence[str]) -> tuple[Feature, ...]:
    """Return the features with one vocabulary for those of these names: all their categories."""
    words: dict[str, int] = {}
    members = {feature.name: feature for feature in features if feature.name in names}
    spellings: dict[str, int] = {}
    for name in names:
        if name not in members or (vocabulary := members[name].vocabulary) is None:
            remedy = f"list it in categorical=[{name!r}]"
            raise DataError(f"column {name!r} has no vocabulary to share; {remedy}")
        codes = [words.setdefault(word, len(words)) for word in vocabulary.to_pylist()]
        spellings |= {text: codes[code] for text, code in members[name].spellings.items()}
    joined = pa.array(list(words), pa.string())
    return tuple(
        replace(f, vocabulary=joined, spellings=spellings) if f.name in members else f
        for f in features
    )
