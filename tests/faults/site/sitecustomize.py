"""Every Python that has this folder on its path runs this first."""

from tests.faults import rig

rig.install()
