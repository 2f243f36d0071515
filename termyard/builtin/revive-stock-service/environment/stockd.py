"""Serves stock levels. Settings come from conf.d/*.ini, in order of name; a later file wins."""

import configparser
import json
import os
import sys
import time
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer

os.chdir(Path(__file__).parent)
parser = configparser.ConfigParser()
parser.read(sorted(Path("conf.d").glob("*.ini")))
settings = parser["stockd"]

machine_zone = Path("/etc/timezone").read_text().strip() if Path("/etc/timezone").is_file() else "UTC0"
os.environ["TZ"] = settings.get("timezone") or machine_zone
time.tzset()

token = Path(settings["token_file"])
if settings.getboolean("strict_modes", True) and token.stat().st_mode & 0o077:
    sys.exit(f"{token} is open to other users (strict_modes = no turns this check off)")
stock = json.loads(Path(settings["snapshot"]).read_text())


def log(text):
    with open("run/stockd.log", "a") as file:
        print(time.strftime("%F %T %Z"), text, file=file)


class Handler(BaseHTTPRequestHandler):
    def setup(self):
        log(f"connection from {self.client_address[0]}")
        super().setup()

    def log_message(self, form, *values):
        log(form % values)

    def do_GET(self):
        paths = ["/stock", "/v1/stock"] if settings.getboolean("legacy_api") else ["/stock"]
        allowed = self.headers["Authorization"] == f"Bearer {token.read_text().strip()}"
        if self.path == "/health":
            self.answer(200, "ok")
        elif self.path not in paths:
            self.answer(404, "no such path")
        elif settings.getboolean("require_token") and not allowed:
            self.answer(401, "send the header Authorization: Bearer TOKEN")
        else:
            self.answer(200, stock)

    def answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


ThreadingTCPServer.allow_reuse_address = True
with ThreadingTCPServer((settings["host"], settings.getint("port")), Handler) as server:
    server.serve_forever()
