"""Which node is in which wave. No I/O."""

from collections.abc import Mapping, Sequence

from cloudcore.controllers.rollouts.spec import Wave


def assign_waves(
    waves: Sequence[Wave], labels: Mapping[str, Mapping[str, str]], taken: Mapping[str, int]
) -> dict[str, int]:
    """The wave of each node in `labels`, from 1. A wave with a limit takes the first nodes there.

    The nodes in `taken` stay where they are. A wave with a limit that has one of them takes no other, so a revision
    that knocks nodes offline does not go on to the next ones.
    """
    result = {node: min(number, len(waves)) for node, number in taken.items() if node in labels}
    filled = set(result.values())
    for number, wave in enumerate(waves, 1):
        if wave.limit and number in filled:
            continue
        pool = [node for node in labels if wave.selects(labels[node])]
        room = wave.size_among(len(pool)) - sum(result.get(node, number + 1) <= number for node in pool)
        result |= dict.fromkeys([node for node in pool if node not in result][: max(room, 0)], number)
    return result
