"""The sizes at which a schedule is most likely to be wrong."""

import random
from collections.abc import Iterator, Mapping, Sequence

Sizes = Mapping[str, int]

_SMALL = 100  # larger edges, those of cache blocks, are tried one at a time to keep cases small
_LARGEST = 10_000


def edge_sizes(blocks: Mapping[str, Sequence[int]], typical: Sizes, seed: int) -> Iterator[Sizes]:
    """Yield sizes in which each axis is 1, and just below, at, just above and twice each of its blocks.

    Axes change together, so the number of cases is that of the longest list of edges, not their product.
    """
    edges = {
        axis: sorted({1, *(size for block in sizes for size in (block - 1, block, block + 1, 2 * block))} - {0})
        for axis, sizes in blocks.items()
    }
    shuffler = random.Random(seed)
    small = {axis: [size for size in sizes if size <= _SMALL] for axis, sizes in edges.items()}
    small = {axis: shuffler.sample(sizes, len(sizes)) for axis, sizes in small.items()}
    for turn in range(max(map(len, small.values()), default=0)):
        yield {**typical, **{axis: sizes[turn % len(sizes)] for axis, sizes in small.items()}}
    ragged = {axis: min(min(sizes, default=0), _SMALL) + 1 for axis, sizes in blocks.items()}
    for axis, sizes in edges.items():
        yield from ({**typical, **ragged, axis: size} for size in sizes if _SMALL < size <= _LARGEST)
