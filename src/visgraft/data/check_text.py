"""A data report as text for a terminal."""

from rich.cells import cell_len

from visgraft.data.check import DataReport, Duplicates

_MAX_GROUPS = 20
_MAX_COPIES = 6


def report_text(report: DataReport) -> str:
    """A table of counts, then the sizes and whatever needs a look."""
    understood = ", ".join(filter(None, [report.task, report.format and f"format {report.format}"]))
    lines = [report.source + (f" ({understood})" if understood else ""), "", *_count_table(report), ""]
    for name, size in report.sizes.items():
        lines.append(f"{name}: {size['min']} to {size['max']}, median {size['median']}")
    lines += [f"damaged: {len(report.damaged)}", *(f"  {sample.reason}" for sample in report.damaged)]
    groups = sorted(report.duplicates, key=lambda group: (not group.conflicting_labels, not group.across_splits))
    lines.append(
        f"groups of duplicates: {len(groups)} ({sum(group.across_splits for group in groups)} across splits, "
        f"{sum(group.conflicting_labels for group in groups)} with conflicting labels)"
    )
    lines += [f"  {_group_line(group)}" for group in groups[:_MAX_GROUPS]]
    if len(groups) > _MAX_GROUPS:
        lines.append(f"  and {len(groups) - _MAX_GROUPS} more, which --json lists")
    lines += [f"note: {note}" for note in report.notes]
    return "\n".join(map(_printable, lines))


def _count_table(report: DataReport) -> list[str]:
    splits = list(report.splits.values())
    has_values = any(split.values for split in splits)
    rows = [["target" if has_values else "class", *report.splits]]
    for name in report.classes:
        if has_values:
            for figure in ("min", "median", "max"):
                figures = (f"{split.values[name][figure]:.7g}" if split.values else "" for split in splits)
                rows.append([f"{_printable(name)}, {figure}", *figures])
        else:
            rows.append([_printable(name), *(str(split.classes.get(name, 0)) for split in splits)])
    if any(split.images_without_tags is not None for split in splits):
        rows.append(["(images without tags)", *(str(split.images_without_tags or 0) for split in splits)])
    if any(split.boxes is not None for split in splits):
        rows.append(["(boxes)", *(str(split.boxes or 0) for split in splits)])
        rows.append(["(images without boxes)", *(str(split.images_without_boxes or 0) for split in splits)])
    rows.append(["(images)", *(str(split.images) for split in splits)])
    name_width = min(max(cell_len(row[0]) for row in rows), 60)
    width = max(10, *(len(count) + 2 for row in rows for count in row[1:]))
    return [
        name + " " * (name_width - cell_len(name)) + "".join(f"{count:>{width}}" for count in counts)
        for name, *counts in rows
    ]


def _group_line(group: Duplicates) -> str:
    names = [
        f"{copy.key} ({copy.split}{'' if copy.label is None else f', {copy.label}'})"
        for copy in group.copies[:_MAX_COPIES]
    ]
    return " = ".join(names) + (f" and {len(group.copies) - _MAX_COPIES} more" if group.copies[_MAX_COPIES:] else "")


def _printable(text: str) -> str:
    """Spell out control characters, which in a file's name could otherwise steer the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
