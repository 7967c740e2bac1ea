"""What the CPU shim replaces. Import it before the shim is installed."""

from k3mega.runtime.cpu_shim.patches import PATCHES

ORIGINALS = {patch: [(owner, name, getattr(owner, name)) for owner, name, _ in patch()] for patch in PATCHES}
