"""Choose a layout for each operator so that the fewest bytes are copied: a minimum cut."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass

import networkx
from networkx.algorithms.flow import boykov_kolmogorov

from core_dimorder.layout.strides import Layout


@dataclass(frozen=True)
class Flow:
    """One tensor. Each end is an operator that may take either layout, or a fixed `Layout`.

    The tensor is copied once if its ends disagree, however many readers share the copy. If it is
    `one_way`, an operator cannot have it copied from contiguous to channels_last. A `lenient`
    reader takes it in either layout if it runs in channels_last itself.
    """

    writer: Hashable
    readers: Sequence[Hashable]
    nbytes: int
    one_way: bool = False
    lenient: Collection[Hashable] = ()


def channels_last_side(flows: Sequence[Flow]) -> set[Hashable]:
    """The ends to run in channels_last: fewest bytes, then fewest copies, then fewest ends."""
    network = networkx.DiGraph()
    network.add_nodes_from(Layout)
    for index, flow in enumerate(flows):
        # Every end reaches every other through one shared edge, which is cut if any two differ.
        # An edge with no capacity cannot be cut.
        entry, leave = ("entry", index), ("leave", index)
        network.add_edge(entry, leave, capacity=flow.nbytes * (len(flows) + 1) + 1)
        for end in (flow.writer, *flow.readers):
            network.add_edge(end, entry)
            if end not in flow.lenient:
                network.add_edge(leave, end)
        if flow.one_way:
            choosers = [end for end in flow.readers if not isinstance(end, Layout)]
            network.add_edges_from((flow.writer, reader) for reader in choosers)
    _, (_, side) = networkx.minimum_cut(
        network, Layout.CONTIGUOUS, Layout.CHANNELS_LAST, flow_func=boykov_kolmogorov
    )
    return set(side) & {end for flow in flows for end in (flow.writer, *flow.readers)}
