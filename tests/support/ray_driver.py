"""Run yeasayer commands that a test sends over a connection, and report the workers' outputs.

Usage: python ray_driver.py FILE_DESCRIPTOR

It receives the arguments of a command. For each batch of outputs, it sends the worker's host and
waits for a reply. It then sends the fields of the `CommandResult`.
"""

import sys
from multiprocessing.connection import Connection

from command import run_cli

from yeasayer.backends.ray_cluster import partitions
from yeasayer.backends.ray_cluster.worker_pool import WorkerPool
from yeasayer.commands.judge import scorers

connection = Connection(int(sys.argv[1]))
assign_partitions, receive_result = WorkerPool._assign_partitions, WorkerPool._receive_result
started_pools = []


def assign_when_ready(pool):
    """Wait for both workers, or the first would finish this small job alone."""
    if pool in started_pools or not any(worker.initialization for worker in pool._workers):
        started_pools.append(pool)
        assign_partitions(pool)


def receive_and_report(pool, worker):
    if batch := receive_result(pool, worker):
        connection.send(pool._hosts[worker.resources.node_id])
        connection.recv()
    return batch


partitions._MIN_TOKENS, partitions._MIN_PREFIX_MULTIPLE = 1, 0
scorers.JUDGE_BATCH_SIZE = 4
WorkerPool._assign_partitions, WorkerPool._receive_result = assign_when_ready, receive_and_report
while True:
    connection.send(tuple(run_cli(*connection.recv())))
