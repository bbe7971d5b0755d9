import subprocess
import sys

WAIT = """
import queue, signal, time
from tokenyard.supervision.children.child import Events
signal.signal(signal.SIGALRM, lambda *_: time.sleep(0.4))
signal.setitimer(signal.ITIMER_REAL, 0.05)
try:
    Events().get(timeout=0.3)
except queue.Empty:
    print("ended")
"""


def test_a_supervisors_wait_ends_when_a_signal_is_handled_as_its_time_runs_out():
    assert subprocess.run([sys.executable, "-c", WAIT], capture_output=True, text=True, timeout=60).stdout == "ended\n"
