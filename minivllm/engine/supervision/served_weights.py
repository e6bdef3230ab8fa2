"""ServedWeights: detects a replica that restarted on other checkpoint files than the rest hold."""

from __future__ import annotations

from minivllm.engine.supervision.core_client import CoreConnection


class ServedWeights:
    """The identity of the checkpoint that the replicas serve.

    An identity derives from the files' paths and times, so it can be compared only among cores of
    one origin: the local ones, or those of one headless process. A new origin is trusted, as the
    content of its checkpoint was compared with the front end's when it joined.
    """

    def __init__(self) -> None:
        self._by_origin: dict[str, str] = {}
        self._trusts_new_origins = True

    def matches(self, core: CoreConnection) -> bool:
        """The first core of an origin sets the identity for that origin."""
        if self._trusts_new_origins:
            self._by_origin.setdefault(core.origin, core.files_identity)
        return self._by_origin.get(core.origin) == core.files_identity

    def switch_to(self, core: CoreConnection) -> None:
        """Serve this core's changed checkpoint, which no other origin is known to have."""
        self._by_origin = {core.origin: core.files_identity}
        self._trusts_new_origins = False
