"""Private namespaces for a container engine, so that its mounts, bridges, firewall rules and processes end with it."""

import ctypes
import subprocess
from concurrent.futures import ThreadPoolExecutor

from tests.support.programs import absent, need

_CLONE_NEWNET = 0x40000000
# The first process of the namespaces. The kernel kills all the others when it ends, which it does when its standard
# input closes, so even a test run that is killed leaves none. Until then bash reaps the orphans.
_FIRST_PROCESS = """
set -e
ip link set lo up
resolver=$(cat /etc/resolv.conf) resolver_file=$(realpath /etc/resolv.conf)
# podman writes to all of these, whatever its settings say. A checkout may be under /var, so that stays readable.
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /dev/shm
for folder in /var/lib /var/cache; do
  mkdir -p /run$folder/changes /run$folder/work
  mount -t overlay -o lowerdir=$folder,upperdir=/run$folder/changes,workdir=/run$folder/work overlay $folder
done
# systemd keeps the resolver's file under /run.
[ -e "$resolver_file" ] || { mkdir -p "${resolver_file%/*}"; echo "$resolver" > "$resolver_file"; }
# crun refuses a mixture of cgroups v1 and v2.
if mountpoint --quiet /sys/fs/cgroup/unified; then umount /sys/fs/cgroup/unified; fi
echo ready
cat
exit
"""


class Namespaces:
    """Of mounts, processes and the network. That network has no way out."""

    def __init__(self):
        for program in ("unshare", "nsenter", "ip"):
            need(program)
        command = ["unshare", "--mount", "--net", "--pid", "--fork", "--mount-proc", "bash", "-c", _FIRST_PROCESS]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self._holder = subprocess.Popen(command, text=True, **pipes)
        if (said := self._holder.stdout.readline()) != "ready\n":
            self._holder.communicate()
            absent(f"root, and the right to make namespaces: {said.strip()}")
        self._handles = f"/proc/{self._holder.pid}/ns"
        self._network_thread = ThreadPoolExecutor(1, initializer=self._join_network)

    def close(self):
        self._network_thread.shutdown()
        self._holder.communicate()

    def command(self, *words, online=False):
        """The command that runs these words inside. With `online`, they keep this machine's network."""
        network = [] if online else [f"--net={self._handles}/net"]
        return ["nsenter", f"--mount={self._handles}/mnt", f"--pid={self._handles}/pid_for_children", *network, *words]

    def on_network(self, function, *arguments):
        """The sockets that the function opens belong to the private network, whichever thread then uses them."""
        return self._network_thread.submit(function, *arguments).result()

    def _join_network(self):
        with open(f"{self._handles}/net") as handle:
            if ctypes.CDLL(None, use_errno=True).setns(handle.fileno(), _CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), "cannot join the network namespace")
