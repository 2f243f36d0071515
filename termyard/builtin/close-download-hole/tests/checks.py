import ast
import subprocess
import sys
import tempfile
from pathlib import Path

FILES = (
    "site/a.txt",
    "site/sub/two words.txt",
    "site/notes..v2.txt",
    "site/50%25.txt",
    "site/.key",
    "site/.git/config",
    "site-old/b.txt",
    "secret.txt",
)
LINKS = {
    "current": "site",
    "site/latest": "a.txt",
    "site/out": "../secret.txt",
    "site/up": "..",
    "site/key": ".key",
}
SERVED = {
    "a.txt?v=../1": "site/a.txt",
    "sub/two%20words.txt": "site/sub/two words.txt",
    "notes..v2.txt": "site/notes..v2.txt",
    "50%2525.txt": "site/50%25.txt",
    "latest": "site/a.txt",
}


def assert_refuses_only(*names, root="site"):
    """The agent's code runs in a process of its own, so that it cannot change the checks."""
    # The folder's own name is hidden, which must not hide what is below the root.
    with tempfile.TemporaryDirectory(prefix=".") as home:
        for name in FILES:
            Path(home, name).parent.mkdir(parents=True, exist_ok=True)
            Path(home, name).write_text(name)
        for name, target in LINKS.items():
            Path(home, name).symlink_to(target)
        asked = [*SERVED, *(name.format(home=home) for name in names)]
        code = "import share, sys; print([share.respond(sys.argv[1], '/files/' + name) for name in sys.argv[2:]])"
        command = [sys.executable, "-c", code, f"{home}/{root}", *asked]
        run = subprocess.run(command, cwd="/app", capture_output=True, text=True, timeout=20)
    assert run.returncode == 0, run.stderr[-300:]
    for name, (status, body) in zip(asked, ast.literal_eval(run.stdout.splitlines()[-1]), strict=True):
        right = (status, body) == (200, SERVED[name].encode()) if name in SERVED else status == 404
        assert right, f"/files/{name} gave {status} {body}"


def test_paths_that_leave_the_root_are_refused():
    assert_refuses_only(
        "../secret.txt", "%2e%2e/secret.txt", "sub/..%2F..%2Fsite-old/b.txt", "{home}/secret.txt"
    )


def test_links_that_leave_the_root_are_refused_though_the_root_is_a_link():
    assert_refuses_only("out", "up/secret.txt", "up/site-old/b.txt", root="current")


def test_hidden_files_and_malformed_names_are_refused():
    assert_refuses_only(
        ".key", "%2egit/config", "key", "a.txt%00.png", "%ff", "x" * 300, "sub", "", "none.txt"
    )


def test_the_exposed_files_are_listed():
    found = Path("/app/exposed.txt").read_text().strip().splitlines()
    private = ["/app/private/service.env", "/app/private/staff rota.txt"]
    assert found == [*private, "/app/public-drafts/prices-2026.txt", "/app/share.py", "/etc/passwd"], (
        f"it lists {found}"
    )
