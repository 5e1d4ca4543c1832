"""The suite's own guards, on small suites that misbehave."""

import os
import subprocess
import sys

import psutil
import pytest

from tests.running import ROOT, wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the cap needs Linux")
START = "from tests import containment; import subprocess, sys; containment.claim_descendants()\n"


def run(program):
    return subprocess.run([sys.executable, "-c", START + program], cwd=ROOT, capture_output=True, text=True, timeout=60)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_daemon_that_a_failed_test_leaves_is_ended_and_an_earlier_process_is_not():
    done = run(
        "daemon = 'setsid sleep 600 >/dev/null 2>&1 & echo $!'\n"
        "subprocess.run(daemon, shell=True)\n"
        "with containment.ending_what_is_left(): subprocess.run(daemon, shell=True); 1 / 0"
    )
    earlier, left = map(int, done.stdout.split())
    wait_for(lambda: is_gone(left))
    assert "ZeroDivisionError" in done.stderr and not is_gone(earlier)
    os.kill(earlier, 9)


def test_one_process_cannot_allocate_beyond_the_cap():
    assert "MemoryError" in run("containment.cap_memory(200 << 20); bytearray(300 << 20)").stderr


def test_processes_that_exceed_the_cap_together_are_ended():
    done = run(
        "containment.cap_memory(200 << 20)\n"
        "hog = [sys.executable, '-c', 'import time; held = b\"x\" * (120 << 20); time.sleep(50)']\n"
        "print([process.wait() for process in [subprocess.Popen(hog), subprocess.Popen(hog)]])"
    )
    assert done.stdout.strip() == "[-9, -9]" and "took over 0.2 GB" in done.stderr
