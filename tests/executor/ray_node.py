"""`python -m tests.executor.ray_node ADDRESS FLAGS...` is `ray start`, kept from calling out.

Even with reporting and the dashboard off, a head's dashboard process asks the metadata services
of three clouds, and tells Ray's makers that reporting is off. And Ray looks for its own address
on the route to a public one.
"""

import os
import sys
from unittest.mock import patch

if __name__ == "__main__":
    address, *flags = sys.argv[1:]
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # so that its children look for none
    from ray.scripts.scripts import start

    with (
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", True),
        patch("ray._private.services.node_ip_address_from_perspective", return_value=address),
        patch("ray._private.node.Node.start_api_server"),
    ):
        start([f"--node-ip-address={address}", "--disable-usage-stats", "--block", *flags])
