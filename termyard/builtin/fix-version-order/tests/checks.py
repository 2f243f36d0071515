import subprocess
import sys
import tempfile


def python(*arguments):
    """The agent's code runs in a process of its own, so that it cannot change the checks."""
    run = subprocess.run([sys.executable, *arguments], cwd="/app", capture_output=True, text=True, timeout=8)
    return run.returncode, run.stdout.split()


def latest(tags, *flags):
    with tempfile.NamedTemporaryFile("w") as file:
        print(*tags.split(), sep="\n", file=file, flush=True)
        return python("latest.py", *flags, file.name)


def assert_ascending(tags):
    code = "import sys, versions; print(*sorted(sys.argv[1:], key=versions.sort_key))"
    _, found = python("-c", code, *reversed(tags.split()))
    assert found == tags.split(), f"sorted as {found}"


def test_numbers_compare_as_numbers_with_the_tags_and_tests_untouched():
    assert_ascending("0.9.9 v0.9.10 0.10.0 v2.0.0 10.0.0")
    run = subprocess.run(["sha256sum", "-c", "/tests/originals.sha256"], cwd="/app", capture_output=True)
    assert run.returncode == 0, "tags.txt or test_versions.py was changed"


def test_pre_releases_are_in_order_whatever_the_prefix_and_build_metadata():
    assert_ascending("3.0.9 3.1.0-7 3.1.0-12 3.1.0-0a 3.1.0-dev 3.1.0-dev.9 3.1.0-dev.10 3.1.0-dev.x 3.1.0")
    code = "from versions import *; print(sort_key('v1.2.3+a-1') == sort_key('1.2.3'), is_version('main'))"
    assert python("-c", code) == (0, ["True", "False"]), "v1.2.3+a-1 must equal 1.2.3, and main is no version"


def test_stable_leaves_out_only_pre_releases():
    tags = "4.9.0 4.10.0+linux-x64 nightly 5.0.0-rc.1"
    assert latest(tags) == (0, ["5.0.0-rc.1"]), f"without --stable: {latest(tags)}"
    assert latest(tags, "--stable") == (0, ["4.10.0+linux-x64"]), f"with --stable: {latest(tags, '--stable')}"


def test_stable_fails_when_no_tag_is_left():
    found = latest("1.0.0-rc.1", "--stable")
    assert found == (1, []), f"exit code and output: {found}"
