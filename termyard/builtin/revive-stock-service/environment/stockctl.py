"""Usage: python3 stockctl.py start|stop|restart|status"""

import fcntl
import os
import signal
import subprocess
import sys
from pathlib import Path

os.chdir(Path(__file__).parent)
Path("run").mkdir(exist_ok=True)
PID = Path("run/stockd.pid")
LOCK = os.open("run/stockd.lock", os.O_CREAT | os.O_RDWR)  # The service holds it for as long as it lives.


def running():
    try:
        fcntl.flock(LOCK, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def start():
    if running():
        sys.exit("already running")
    with open("run/stockd.log", "a") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        service = subprocess.Popen(
            [sys.executable, "stockd.py"], pass_fds=[LOCK], start_new_session=True, **streams
        )
    PID.write_text(f"{service.pid}\n")
    print("started")


def stop():
    if running():
        os.kill(int(PID.read_text()), signal.SIGTERM)
        fcntl.flock(LOCK, fcntl.LOCK_EX)
    print("stopped")


def status():
    if not running():
        sys.exit("not running")
    print("running")


ACTIONS = {"start": [start], "stop": [stop], "restart": [stop, start], "status": [status]}
for step in ACTIONS.get(" ".join(sys.argv[1:])) or sys.exit(__doc__):
    step()
