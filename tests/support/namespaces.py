"""Linux namespaces that stand in for machines, with no route to any other network."""

import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

_NAMESPACE_FLAGS = ("--net", "--mount", "--pid", "--ipc", "--uts")
_UNSHARE = ("unshare", *_NAMESPACE_FLAGS, "--fork", "--kill-child", "--mount-proc")
# Each machine has its own tmpfs here. The path is short enough for Unix sockets.
_PRIVATE_DIRECTORY = "/run"
_SETUP_SCRIPT = f"""
mount -t tmpfs tmpfs {_PRIVATE_DIRECTORY}
mount -t tmpfs tmpfs /dev/shm
hostname localhost
ip link set lo up
echo ready
exec cat
"""
_INHERITED_VARIABLES = ("PATH", "PYTHONPATH", "PYTHONPYCACHEPREFIX", "LD_LIBRARY_PATH")


def find_namespace_failure():
    """Return why this process cannot create namespaces and veth pairs, or None if it can."""
    command = [*_UNSHARE, "sh", "-ec", "nsenter -t 1 -n ip link add type veth"]
    try:
        return subprocess.run(command, capture_output=True, text=True).stderr.strip() or None
    except OSError as error:
        return str(error)


class Machine:
    """Its init process reads a pipe, so all its processes end even if this one is killed."""

    def __init__(self, address, stack):
        self.address, self._processes = address, []
        self._unshare = stack.enter_context(
            subprocess.Popen(
                [*_UNSHARE, "sh", "-ec", _SETUP_SCRIPT],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
        )
        stack.callback(self.kill)
        assert self._unshare.stdout.readline() == b"ready\n"
        [init] = psutil.Process(self._unshare.pid).children()
        self.pid = init.pid
        # Deleting the network namespace would also delete the peer's end of the veth pair.
        stack.callback(os.close, os.open(f"/proc/{self.pid}/ns/net", os.O_RDONLY))
        self.home = Path(f"/proc/{self.pid}/root{_PRIVATE_DIRECTORY}")

    def start_process(self, *command, environment=None, **options):
        variables = {name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ}
        variables |= dict.fromkeys(("HOME", "TMPDIR"), _PRIVATE_DIRECTORY) | (environment or {})
        arguments = ["nsenter", "--target", self.pid, *_NAMESPACE_FLAGS, *command]
        process = subprocess.Popen(
            [*map(str, arguments)], env=variables, stdin=subprocess.DEVNULL, **options
        )
        self._processes.append(process)
        return process

    def run_command(self, *command):
        process = self.start_process(*command, stdout=subprocess.PIPE, text=True)
        output, _ = process.communicate()
        assert process.returncode == 0, command
        return output

    def start_python(self, *arguments, **options):
        return self.start_process(sys.executable, *arguments, **options)

    def count_unroutable_packets(self):
        """Return how often a process tried to reach an address outside the machines' network."""
        names, values = Path(f"/proc/{self.pid}/net/snmp").read_text().splitlines()[:2]
        return int(values.split()[names.split().index("OutNoRoutes")])

    def kill(self):
        self._unshare.stdin.close()
        for process in [self._unshare, *self._processes]:
            process.wait()


@contextmanager
def create_linked_machines():
    """Yield two machines that a veth pair connects to each other, and to nothing else."""
    with ExitStack() as stack:
        first, second = (Machine(f"192.0.2.{number}", stack) for number in (1, 2))
        # The peer's pid is valid only in this process's PID namespace.
        command = f"nsenter -t {first.pid} -n ip link add eth0 type veth peer name eth0 netns"
        subprocess.run([*command.split(), str(second.pid)], check=True)
        for machine in (first, second):
            machine.run_command("ip", "address", "add", f"{machine.address}/30", "dev", "eth0")
            machine.run_command("ip", "link", "set", "eth0", "up")
        yield first, second
