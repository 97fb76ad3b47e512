"""A Ray cluster of several nodes on this machine, for trying out submission and failures.

    export RAY_AUTH_TOKEN=$(openssl rand -hex 32)
    python cluster/loopback.py --nodes 2

It listens on loopback only. Ctrl-C ends the processes that it started, and no others.
"""

import argparse
import json
import os
import signal
import tempfile
from contextlib import suppress

from swag_dist.service.ray.cluster import loopback, private_home


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--nodes", type=int, default=2)
    parser.add_argument("--cpus", type=int, default=1, help="on each node")
    parser.add_argument("--port", type=int, default=8265, help="of the dashboard, which takes jobs")
    options = parser.parse_args()
    if "RAY_AUTH_TOKEN" not in os.environ:
        parser.error("set RAY_AUTH_TOKEN first, here and wherever you submit from")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with loopback(), tempfile.TemporaryDirectory() as home, private_home(home):
        from ray.cluster_utils import Cluster

        cluster = Cluster()
        each = {
            "num_cpus": options.cpus,
            "object_store_memory": 200 << 20,
            # Any free one. Another Ray on this machine holds the default, and then no job starts.
            "dashboard_agent_listen_port": 0,
        }
        try:
            nodes = [cluster.add_node(include_dashboard=True, dashboard_port=options.port, **each)]
            for index in range(1, options.nodes):
                # Nodes that shared this folder would replace a job's files under one another.
                nodes.append(cluster.add_node(runtime_env_dir_name=f"runtime{index}", **each))
            raylets = [node.all_processes["raylet"][0].process.pid for node in nodes]
            where = {
                "submit_to": f"http://127.0.0.1:{options.port}",
                "ray_address": cluster.address,
            }
            print(json.dumps(where | {"raylet_pids": raylets}), flush=True)
            with suppress(KeyboardInterrupt):
                while True:
                    signal.pause()
        finally:
            cluster.shutdown()


if __name__ == "__main__":
    main()
