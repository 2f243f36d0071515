import json
import socket
import subprocess
import sys
import time
from http.client import HTTPConnection

PORT = 8750
TOKEN = "not-a-real-token-4417"
STOCK = {"bolt-m6": 385, "hinge-80": 90, "washer-m6": 1175}


def control(action):
    return subprocess.run([sys.executable, "/app/stockctl.py", action], capture_output=True, timeout=20)


def listens(host, port=PORT):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


def get_stock(token):
    connection = HTTPConnection("127.0.0.1", PORT, timeout=20)
    connection.request("GET", "/stock", headers={"Authorization": f"Bearer {token}"} if token else {})
    response = connection.getresponse()
    return response.status, json.load(response)


def assert_serves():
    deadline = time.monotonic() + 20
    while not listens("127.0.0.1"):  # It may have been started a moment ago.
        assert control("status").returncode == 0, "the service is not running"
        assert not listens("127.0.0.1", 8080), "the service is on its old port"
        assert time.monotonic() < deadline, f"nothing listens on port {PORT}"
        time.sleep(0.05)
    assert not listens("127.0.0.2"), "the service listens on other addresses too"
    assert get_stock(TOKEN) == (200, STOCK), f"with the token, /stock gives {get_stock(TOKEN)}"
    assert get_stock(None)[0] == 401, "/stock answers without the token"


def test_the_service_is_up_with_its_code_and_snapshots_untouched():
    assert_serves()
    run = subprocess.run(["sha256sum", "-c", "/tests/originals.sha256"], cwd="/app", capture_output=True)
    assert run.returncode == 0, "stockd.py, stockctl.py or a file in snapshots was changed"


def test_it_comes_back_the_same_after_a_restart():
    assert control("restart").returncode == 0, "stockctl.py restart fails"
    assert_serves()
