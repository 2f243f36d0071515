"""The generated parts of a native sandbox's root."""

import os
from contextlib import suppress
from pathlib import Path

from termyard.engine.files import File
from termyard.engine.sandbox.base import HOST_IMAGE, LOG_FOLDERS, Image
from termyard.engine.sandbox.native.jobs import HOSTNAME

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
HOST = Image(name=HOST_IMAGE, workdir="/app", env={"LANG": "C.UTF-8"})

_BESIDE_USR = ("/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32")
_PUBLIC_ETC = (
    *("/etc/alternatives", "/etc/ld.so.cache", "/etc/os-release", "/etc/protocols", "/etc/services"),
    *("/etc/ssl/certs", "/etc/ssl/openssl.cnf", "/etc/pki/tls/certs", "/etc/pki/ca-trust/extracted"),
    "/etc/terminfo",
)
_ACCOUNTS = {
    "/etc/passwd": "root:x:0:0:root:/root:/bin/bash\nnobody:x:65534:65534:nobody:/:/usr/sbin/nologin\n",
    "/etc/group": "root:x:0:\nnogroup:x:65534:\n",
    "/etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
}


def top_layer(*, own_network: bool) -> list[File]:
    """What goes over any image: mount points, the log folders and the network's files."""
    texts = {
        "/etc/hostname": f"{HOSTNAME}\n".encode(),
        "/etc/hosts": f"127.0.0.1 localhost\n::1 localhost\n127.0.1.1 {HOSTNAME}\n".encode(),
        "/etc/resolv.conf": b"nameserver 10.0.2.3\n",  # slirp4netns answers there.
    }
    if not own_network:
        with suppress(OSError):
            texts["/etc/resolv.conf"] = Path("/etc/resolv.conf").read_bytes()
            texts["/etc/hosts"] += Path("/etc/hosts").read_bytes()
    folders = [File(path, "dir", mode=0o755) for path in ("/etc", "/proc", "/sys", "/dev")]
    return [*folders, *LOG_FOLDERS, *(File(path, data=text) for path, text in texts.items())]


def host_binds() -> dict[str, str]:
    """All that the `host` image shows of this machine."""
    system = [path for path in ("/usr", *_BESIDE_USR) if not os.path.islink(path)]
    return {path: path for path in (*system, *_PUBLIC_ETC) if os.path.exists(path)}


def host_layer() -> list[File]:
    files = [File(path, "dir", mode=0o755) for path in ("/app", "/home", "/opt", "/run", "/var", "/var/log")]
    files += [
        File("/root", "dir", mode=0o700),
        File("/tmp", "dir", mode=0o1777),
        File("/var/tmp", "dir", mode=0o1777),
    ]
    files += [File(path, data=text.encode()) for path, text in _ACCOUNTS.items()]
    files += [
        File(path, "symlink", os.fsencode(os.readlink(path))) for path in _BESIDE_USR if os.path.islink(path)
    ]
    return files + [File(path, "dir" if os.path.isdir(path) else "file", mode=0o755) for path in host_binds()]
