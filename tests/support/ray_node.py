"""Run `ray start` at an IP address, without Ray's lookups of other hosts.

Usage: python ray_node.py IP_ADDRESS [OPTION...]
"""

import sys

from ray._private import ray_constants, services
from ray._private.node import Node
from ray.scripts.scripts import start

ip_address, *options = sys.argv[1:]
# Child processes keep the environment's value, with which they never look up a route.
ray_constants.ENABLE_RAY_CLUSTER = True
services.node_ip_address_from_perspective = lambda _: ip_address
Node.start_api_server = lambda *_, **__: None
start([*options, f"--node-ip-address={ip_address}", '--resources={"TPU": 0}'])
