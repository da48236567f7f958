"""Which column of a table or a shard holds the groups."""

import re
from collections.abc import Collection, Sequence

from visgraft.data.formats.delimited.cells import Cells
from visgraft.data.formats.delimited.layout import missing_column, plain_name
from visgraft.data.formats.format import DataOptions
from visgraft.data.group_column import NO_COLUMN, GroupColumn

_NUMBER = "(id|uid|uuid|no|nr|num|number|name|key|code)"
# The widest first: a patient has several lesions. A word that may as well describe the image needs its "id".
_USUAL = [
    re.compile(pattern)
    for pattern in (
        f"group{_NUMBER}?",
        f"(patient|subject|participant|person|donor|individual){_NUMBER}?|(animal|user|identity)(id|uid)",
        f"(video|clip|recording){_NUMBER}?|(sequence|seq|case|study|studyinstance|exam|session)(id|uid)",
        f"(slide|specimen|wafer|lot){_NUMBER}?|(lesion|series|track|scene|batch)(id|uid)|case(no|number)",
        f"serial{_NUMBER}?|(part|item|unit|sample|object)(id|uid)",
    )
]


def group_candidates(header: Sequence[str], options: DataOptions) -> list[int]:
    """The column that the user named, or else those that are plainly groups, the likeliest first."""
    if options.version == 1 or options.group_column == NO_COLUMN:
        return []
    names = list(map(plain_name, header))
    if (named := options.group_column) is None:
        return [column for usual in _USUAL for column, name in enumerate(names) if usual.fullmatch(name)]
    exact = [column for column, name in enumerate(header) if name == named]
    return (exact or [column for column, name in enumerate(names) if name and name == plain_name(named)])[:1]


def named_group_column(cells: Cells, options: DataOptions) -> list[int]:
    """It can hold no targets. Only the training data must have it, and that is read before any names are known."""
    if "group_column" not in options.columns:
        return []
    if not (found := group_candidates(cells.layout.header, options)) and not options.names:
        raise missing_column(cells.table, cells.layout.header, "group", options.group_column)
    return found


def read_groups(cells: Cells, options: DataOptions, targets: Collection[int]) -> GroupColumn | None:
    """A value for each row, if the table has such a column beside those of the `targets`."""
    is_named = "group_column" in options.columns
    for column in group_candidates(cells.layout.header, options):
        if column in cells.columns and (is_named or (column not in targets and any(cells.columns[column]))):
            return GroupColumn.of(cells.name(column), cells.columns[column], is_named=is_named)
    return None
