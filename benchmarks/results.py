"""Measured times, and the JSON files that hold them."""

import dataclasses
import json
import pkgutil

from benchmarks import suites

SUITE_NAMES = [module.name for module in pkgutil.iter_modules(suites.__path__)]
#: The peer of a case for which no other library is installed.
MEMORY_PEER = "memory speed"


@dataclasses.dataclass
class Result:
    """The seconds per call of one case."""

    name: str
    numpy: float
    torch: float
    peers: dict[str, float]
    floor: float | None
    variants: dict[str, float]  # the slower of NumPy and torch

    @property
    def fastest_peer(self):
        return min(self.peers, key=self.peers.get)

    @property
    def ratio(self):
        """The fastest peer's time over the slower of our NumPy and torch times."""
        return self.peers[self.fastest_peer] / max(self.numpy, self.torch)

    @property
    def is_target_missed(self):
        return self.floor is not None and self.ratio < self.floor


def write_results(path, results_by_suite):
    path.write_text(json.dumps(results_by_suite, indent=1, default=dataclasses.asdict), "utf-8")


def read_results(path):
    """Return each suite's list of `Result`, from a file that ``--json`` wrote."""
    content = json.loads(path.read_text("utf-8"))
    return {suite: [Result(**fields) for fields in rows] for suite, rows in content.items()}
