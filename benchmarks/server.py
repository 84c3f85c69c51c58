"""Throughput of the server backend against the ideal rate: `python -m benchmarks.server`."""

import argparse
import multiprocessing
import statistics
import time

from tests.support.mock_server import MODEL, MockServer
from yeasayer.backends.openai_api import OpenAIBackend
from yeasayer.core.answers import Answers
from yeasayer.core.request import Request

LATENCY_SECONDS = 0.05
CONCURRENCY = 32
TARGET_RATE_FRACTION = 0.8


def run_mock_server(pipe):
    with MockServer("vllm", script=lambda _: time.sleep(LATENCY_SECONDS)) as server:
        pipe.send(server.url)
        pipe.recv()


def measure_throughput(url, request_count):
    """Return outputs per second, including preparation, the preflight and new connections."""
    backend = OpenAIBackend(MODEL, server=url, concurrency=CONCURRENCY)
    requests = [
        Request(f"Is statement {index} true? Answer YES or NO.", Answers(), max_new_tokens=8)
        for index in range(request_count)
    ]
    start = time.perf_counter()
    output_count = sum(
        len(batch) for batch in backend.run_requests(backend.prepare_requests(requests))
    )
    return output_count / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=3200)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    # The mock runs in a separate process, so that it does not compete for the GIL.
    parent_pipe, child_pipe = multiprocessing.Pipe()
    multiprocessing.Process(target=run_mock_server, args=(child_pipe,), daemon=True).start()
    url, start_cpu_seconds = parent_pipe.recv(), time.process_time()
    rates = [measure_throughput(url, options.requests) for _ in range(options.repeats)]
    cpu_seconds_per_request = (time.process_time() - start_cpu_seconds) / (
        options.requests * options.repeats
    )
    ideal_rate = CONCURRENCY / LATENCY_SECONDS
    rate_fraction = statistics.median(rates) / ideal_rate
    print(
        f"{LATENCY_SECONDS * 1000:.0f} ms latency, {CONCURRENCY} at a time: "
        f"ideal {ideal_rate:.0f} a second"
    )
    print(
        f"measured {', '.join(f'{value:.0f}' for value in rates)}: "
        f"median {rate_fraction:.0%} of ideal"
    )
    print(f"the client's CPU time is {cpu_seconds_per_request * 1000:.2f} ms a request")
    raise SystemExit(rate_fraction < TARGET_RATE_FRACTION)


if __name__ == "__main__":
    main()
