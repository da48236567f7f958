"""Groups of images that show the same thing, as their pixels tell.

No distance says so by itself: two parts on a production line may be more alike than two shots of one flower. A group
is a cluster that stands clear of all other images, and is too small to be a kind of thing.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from visgraft.data.images.thumbnail import Thumbnails
from visgraft.data.leaks.likeness import character, distances, exposed_alike, layout, palette
from visgraft.data.leaks.neighbours import Pairs, components, firsts, nearest

Links = tuple[Pairs, Pairs, NDArray[np.float32]]

_CANDIDATES = 4
_ROUNDS = 4
# In the units of `distances`: the usual link of a group, the same where a mistake costs more, and a re-saved file's.
_ALIKE, _SURELY_ALIKE, _COPY = 0.42, 0.15, 0.03
# The nearest outsider is this many times as far as the members usually are from each other.
_GAP, _SURE_GAP, _COPY_GAP = 1.45, 3.0, 3.0
# The grey levels by which saving again changes a thumbnail.
COPY_LEVELS = 3
# One link of a group may be this many times the limit.
_STRETCH = 1.3
_OF_A_STRANGER = 0.6
# In the units of `layout`. Images with no neighbour so near are surely like none, which spares most of the work.
_WORTH_A_LOOK = 400
_FEW, _MOST_COPIES = 16, 3


def largest_groups(classes: NDArray[np.int64] | None, count: int) -> Pairs:
    """For each image, the size up to which a cluster around it may be one object, and not what its class looks like."""
    sizes = np.full(count, count // 2) if classes is None else np.bincount(classes)[classes]
    # A rare class is often a few objects that were each shot many times.
    is_rare = 2 * sizes <= sizes.max(initial=0)
    return np.maximum(np.where(is_rare, 2 * sizes // 3, 2 * sizes // 5), np.clip(sizes // 2, 2, _FEW))


def near_copies(thumbnails: Thumbnails, classes: NDArray[np.int64] | None, *, sure: bool = False) -> Pairs:
    """For each image, the lowest index of its group. Exact copies should have been taken out.

    `sure` groups are of a few re-saved, resized or slightly shifted images. The others take in long clips, and
    copies that were mirrored, turned or cropped.
    """
    count = len(thumbnails)
    if count < 2:
        return np.arange(count)
    links = first, second, lengths = _links(thumbnails, sure)
    groups = _clear_clusters(links, thumbnails, classes, _SURELY_ALIKE if sure else _ALIKE, sure)
    if sure:
        return _clear_as_they_lie(groups, thumbnails)
    # Among plain or smooth pictures a stranger comes close by chance, so a link must be far shorter than theirs.
    strangers, is_between = np.full(count, np.inf), groups[first] != groups[second]
    for ends in (first, second):
        np.minimum.at(strangers, groups[ends[is_between]], lengths[is_between])
    reach = _OF_A_STRANGER * float(np.median(strangers[groups]))
    return groups if reach >= _ALIKE else _clear_clusters(links, thumbnails, classes, max(reach, _SURELY_ALIKE), sure)


def _clear_as_they_lie(groups: Pairs, thumbnails: Thumbnails) -> Pairs:
    """Two drawings of one shape fit well once they are laid over each other. Copies are near without that, too."""
    alone = np.arange(len(groups))
    if (groups == alone).all():
        return groups
    neighbours, gaps = nearest(exposed_alike(thumbnails), _CANDIDATES)
    is_fellow = groups[neighbours] == groups[:, None]
    is_clear = is_fellow[:, 0] & (np.where(is_fellow, np.inf, gaps).min(axis=1) >= _SURE_GAP * gaps[:, 0])
    return firsts(np.where(is_clear, groups, len(groups) + alone))


def _clear_clusters(
    links: Links, thumbnails: Thumbnails, classes: NDArray[np.int64] | None, reach: float, sure: bool
) -> Pairs:
    """Join the images along ever longer links, and keep the largest clusters whose usual link is within `reach`."""
    (first, second, lengths), count, gap = links, len(thumbnails), _SURE_GAP if sure else _GAP
    limits = largest_groups(classes, count).clip(max=_FEW if sure else count).tolist()
    kinds = [0] * count if classes is None else classes.tolist()
    roots, clusters, groups = list(range(count)), dict[int, _Cluster](), np.arange(count)
    most_mixed = 2 if sure else min(max(count // 20, 2), _FEW)

    def root(image: int) -> int:
        while roots[image] != image:
            roots[image] = roots[roots[image]]
            image = roots[image]
        return image

    def close(cluster: _Cluster, outsider: float) -> None:
        """Make it a group, in the place of those within it, if the `outsider` is far enough."""
        size = len(cluster.members)
        if not 1 < size <= min(cluster.limit, most_mixed if cluster.kind < 0 else size):
            return
        usual = cluster.total / (size - 1)
        is_clear = max(usual, cluster.widest / _STRETCH) <= reach and outsider >= max(gap * usual, _ALIKE)
        # Among look-alikes only a copy stands out.
        is_copy = size <= _MOST_COPIES and cluster.kind >= 0 and cluster.widest <= min(_COPY, outsider / _COPY_GAP)
        if is_clear or (is_copy and np.ptp(thumbnails[cluster.members], axis=0).mean() <= COPY_LEVELS):
            groups[cluster.members] = min(cluster.members)

    order = np.lexsort((second, first, lengths))
    order = order[lengths[order] < max(gap * reach, _ALIKE)]
    for one, other, length in zip(first[order].tolist(), second[order].tolist(), lengths[order].tolist(), strict=True):
        if (one := root(one)) != (other := root(other)):
            pair = [clusters.pop(each, _Cluster([each], kinds[each], limits[each])) for each in (one, other)]
            for cluster in pair:
                close(cluster, length)
            smaller, larger = sorted(pair, key=lambda cluster: len(cluster.members))
            roots[other], clusters[one] = one, larger.take(smaller, length)
    for cluster in clusters.values():
        close(cluster, np.inf)
    return groups


@dataclass
class _Cluster:
    """`kind` is its class, or -1 for several. `total` and `widest` are of the links that hold it together."""

    members: list[int]
    kind: int
    limit: int
    total: float = 0.0
    widest: float = 0.0

    def take(self, other: "_Cluster", length: float) -> "_Cluster":
        self.members += other.members
        self.kind, self.limit = self.kind if self.kind == other.kind else -1, max(self.limit, other.limit)
        self.total, self.widest = self.total + other.total + length, length
        return self


def _links(thumbnails: Thumbnails, sure: bool) -> Links:
    """The two ends and the length of each link from an image to its likeliest near-copies.

    The neighbours of a large cluster's images all lie within it. So the search is repeated with one image for each
    cluster, which finds what the cluster is like.
    """
    count = len(thumbnails)
    descriptions = [describe(thumbnails) for describe in ([layout] if sure else [layout, character, palette])]
    first, second, lengths = np.zeros(0, np.intp), np.zeros(0, np.intp), np.zeros(0, np.float32)
    leaders, is_asked = np.arange(count), np.ones(count, bool)
    sizes = np.ones(count, np.intp)
    for turn in range(_ROUNDS):
        found = [nearest(each[leaders], _CANDIDATES) for each in descriptions]
        if sure and not turn:
            is_asked = found[0][1][:, 0] < _WORTH_A_LOOK
        if not is_asked.any():
            break
        images, others = leaders[is_asked], leaders[np.hstack([each for each, _ in found])[is_asked]]
        first, second = np.append(first, images.repeat(others.shape[1])), np.append(second, others)
        lengths = np.append(lengths, distances(thumbnails, images, others, mirrors=not sure))
        is_short = lengths < _ALIKE
        before, sizes = sizes, np.bincount(components(count, first[is_short], second[is_short]), minlength=count)
        leaders = np.flatnonzero(sizes)
        is_asked = (sizes > before)[leaders]
        if len(leaders) < 2 or not is_asked.any():
            break
    return first, second, lengths
