"""What a rank must know of the others before it can load its part of a checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from ckpt import _native
from ckpt._boxes import is_distributed
from ckpt._model import match_names
from ckpt._ranks import Ranks
from ckpt._sharing import digests_together
from ckpt._transport import place_in_job


@dataclass
class Peers:
    rank: int = 0
    size: int = 1
    names: frozenset[str] = frozenset()  # that the model has on any rank, if there are several
    digests: dict[str, str] = field(default_factory=dict)  # of sharded weights, by the names of the omitted ones

    def elsewhere(self, live: list[str], stored: list[str]) -> set[str]:
        """The stored names that are for other ranks alone, as in a pipeline."""
        if len(self.names) <= len(live):
            return set()
        return set(match_names(self.names, stored).values()) - set(match_names(live, stored).values())


def consult(ranks: Ranks, checkpoint: _native.Checkpoint, get_state: Callable[[], dict[str, object]]) -> Peers:
    """Collective. `get_state` gives this rank's part of the model by name."""
    if ranks.size == 1:
        return Peers(*place_in_job())
    state = ranks.agree(get_state)
    peers = Peers(ranks.rank, ranks.size, ranks.all_reduce(frozenset(state), frozenset.union))
    if omitted := checkpoint.omitted_names():
        bases = {theirs: state[ours] for ours, theirs in match_names(state, omitted).items()}
        sharded = {name: one for name, one in bases.items() if isinstance(one, Tensor) and is_distributed(one)}
        peers.digests = digests_together(ranks, {name: one for name, one in sharded.items() if not one.is_meta})
    return peers
