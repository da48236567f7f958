"""From a folder of photos and masks to datasets."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from visgraft.core.errors import DataError, first_few
from visgraft.data.dataset import Paired
from visgraft.data.formats.format import DataFormat, DataOptions, Splits
from visgraft.data.formats.leftovers import left_out
from visgraft.data.formats.masks.class_lists import find_class_list
from visgraft.data.formats.masks.pairing import Pairing, find_examples, pair_up
from visgraft.data.formats.masks.rules import Name
from visgraft.data.formats.masks.splits import splits_by_folder, splits_by_list
from visgraft.data.formats.tree import split_word
from visgraft.data.images.files import ImageFiles
from visgraft.data.images.listing import list_images, visible_entries
from visgraft.data.splits import SPLITS
from visgraft.data.targets.class_maps import ClassMaps
from visgraft.data.targets.legend import READINGS
from visgraft.data.targets.mask_images import read_masks

_NAME = "masks"
_IF_CLASSES = "If the folders are classes of images, pass --format folder."


def _claims(path: Path, options: DataOptions) -> str | None:
    return _search(path, *list_images(path), options) if path.is_dir() else None


def _search(path: Path, images: Sequence[str], files: Sequence[str], options: DataOptions) -> str | None:
    # A classifier knows its classes, whatever they look like.
    if options.names and not _is_asked_for(options) and {key.split("/")[0] for key in images} <= set(options.names):
        return None
    examples = find_examples(path, images, are_expected=_is_asked_for(options))
    return next((f"photos with masks, such as {each.photo} and {each.mask}" for each in examples.values()), None)


def _is_asked_for(options: DataOptions) -> bool:
    return options.task == ClassMaps.task or _NAME in ((options.format or "").partition(":")[0], *options.prefer)


def _open(root: Path, options: DataOptions) -> Splits:
    images, files = list_images(root)
    names = {key: Name.of(key) for key in images}
    variants = (options.format or "").split(":")[1:]
    pairings = _pairings(root, names, next((each for each in variants if each not in READINGS), ""), options)
    masks = {photo: mask for each in pairings for photo, mask in each.masks.items()}
    bare, spare = _unpaired(names, pairings, masks)
    photos, notes = _by_split(root, sorted([*masks, *bare]), masks, files)
    notes += left_out(root, "masks without a photo", spare)
    # The masks of a test split may be withheld.
    labelled = {split: keys for split, keys in photos.items() if split != "test" or not masks.keys().isdisjoint(keys)}
    stored = {split: ImageFiles(root, root, keys) for split, keys in photos.items()}
    if split_word(root.absolute().name):  # The list may lie beside the splits.
        files = files or [f"../{entry.name}" for entry in visible_entries(root / "..") if entry.is_file()]
    truths, more = read_masks(
        [
            (stored[split], ImageFiles(root, root, [masks.get(key, "") for key in labelled[split]]))
            for split in labelled
        ],
        find_class_list(root, files),
        options.names,
        options.unlabelled,
        next((each for each in variants if each in READINGS), ""),
    )
    truth_of = dict(zip(labelled, truths, strict=True))
    classes = truths[0].names if truths else []
    return {split: Paired(stored[split], truth_of.get(split), classes=classes, notes=notes + more) for split in photos}


def _pairings(root: Path, names: Mapping[str, Name], wanted: str, options: DataOptions) -> list[Pairing]:
    examples = find_examples(root, list(names), are_expected=True)
    if not _is_asked_for(options):
        photo, mask, is_sure = max(examples.values(), key=lambda example: example.is_sure)
        if options.task or not is_sure:
            raise DataError(
                f"{root} seems to hold photos with masks, such as {photo} and {mask}. For segmentation, pass --task "
                f"{ClassMaps.task}. {_IF_CLASSES}"
            )
    if not (pairings := pair_up(root, names, examples, wanted)):
        found = first_few(sorted({example.mask for example in examples.values()}), 3)
        raise DataError(f"no masks in {root} have {wanted!r} in their paths. Give a piece of one, such as of {found}.")
    return pairings


def _unpaired(names: Mapping[str, Name], pairings: list[Pairing], masks: Mapping[str, str]) -> tuple[list[str], ...]:
    """The photos and the masks that lack the other. Any further images are of another kind."""
    used = {*masks, *masks.values()}
    bare, spare = [], []
    for rule, pairs in pairings:
        photo_homes, mask_homes = ({names[key].folder for key in keys} for keys in (pairs, pairs.values()))
        marks = {word for word in rule.mask.words if not word.isdigit()}
        for key, name in names.items():
            if key in used:
                continue
            if rule.is_mask(name):
                spare += [key] * (name.folder in mask_homes or bool(rule.mask.runs))
            elif rule.photo.core(name.stem) and not (rule.mask.runs and marks.issubset(name.stem.split())):
                # A cover picture may lie beside the folders of the splits.
                is_at_home = name.folder in photo_homes and (name.splits or not names[next(iter(pairs))].splits)
                bare += [key] * bool(is_at_home or (rule.photo.words and rule.photo.is_in(name.folder)))
    return sorted(set(bare) - set(spare)), sorted(set(spare))


def _by_split(
    root: Path, photos: list[str], masks: Mapping[str, str], files: Sequence[str]
) -> tuple[dict[str | None, list[str]], list[str]]:
    split_of, notes = splits_by_folder(photos, masks), []
    if not any(split_of.values()):
        listed, lists = splits_by_list(root, files, photos)
        split_of |= listed
        if "train" in listed.values():
            notes = left_out(root, f"photos that are not in {first_few(lists)}", sorted(masks.keys() - listed.keys()))
            photos = [photo for photo in photos if photo in listed]
    found = {split: [photo for photo in photos if (split_of[photo] or "train") == split] for split in SPLITS}
    if not found["val"] and not found["test"]:
        return {None: photos}, notes
    return {split: keys for split, keys in found.items() if keys}, notes


MASKS = DataFormat(
    _NAME, "a folder of photos and masks", _claims, _open, (".txt", ".lst", ".csv", ".json", ".names"),
    (ClassMaps.task,), search=_search,
)  # fmt: skip
