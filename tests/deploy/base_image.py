"""A base image made from Debian's packages, for a machine that can reach those and no registry of images."""

import os
import ssl

from tests.support.programs import need

NAME = "localhost/debian-python:bookworm"
_RELEASE = "bookworm"  # Its Python is 3.11, like that of the Dockerfile's own base.
_CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
# With ccache, the images reuse the kernels that this machine has compiled from the same sources.
_PACKAGES = ("python3-pip", "python-is-python3", "passwd", "ccache")
_LEFT_OUT = ("doc", "info", "locale", "zoneinfo")  # Under /usr/share: thousands of files that nothing here reads.
_ENVIRONMENT = {
    "PATH": "/usr/lib/ccache:/usr/local/bin:/usr/sbin:/usr/bin",
    "CCACHE_DIR": "/var/cache/ccache",
    "PIP_CERT": _CERTIFICATES,
}


def make(podman, folder):
    archive = folder / "base.tar"
    # A package mirror may be signed by an authority that only this machine knows.
    certificates = ssl.get_default_verify_paths().cafile or _CERTIFICATES
    options = [
        "--variant=apt",
        f"--include={','.join(_PACKAGES)}",
        "--dpkgopt=force-unsafe-io",
        *(f"--dpkgopt=path-exclude=/usr/share/{name}/*" for name in _LEFT_OUT),
        '--customize-hook=rm "$1"/usr/lib/python3.11/EXTERNALLY-MANAGED',
        f"--customize-hook=upload {certificates} {_CERTIFICATES}",
    ]
    podman.run_online(need("mmdebstrap"), *options, _RELEASE, archive)
    own = {name: value for name, value in os.environ.items() if name.startswith("CCACHE_")}
    variables = [f"--change=ENV {name}={value}" for name, value in (own | _ENVIRONMENT).items()]
    podman("import", *variables, archive, NAME)
    archive.unlink()


def build_options():
    """What a build on this base adds to its command."""
    cache = os.environ.get("CCACHE_DIR", "")
    mounts = [f"--volume={cache}:{_ENVIRONMENT['CCACHE_DIR']}"] if os.path.isdir(cache) else []
    return [f"--build-arg=BASE={NAME}", *mounts]
