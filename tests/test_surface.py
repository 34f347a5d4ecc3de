"""surface.txt is what users' programs may rely on. Never change or remove a line.

To add what has become public, run: PIN_SURFACE=1 pytest tests/test_surface.py
"""

import os
from pathlib import Path

from support.surface import describe

PINNED = Path(__file__).with_name("surface.txt")


def test_the_public_surface_is_the_pinned_one(service):
    pinned, found = PINNED.read_text().splitlines(), describe(service)
    gone, new = [line for line in pinned if line not in found], [line for line in found if line not in pinned]
    assert not gone, "Gone or changed:\n" + "\n".join(gone)
    if os.environ.get("PIN_SURFACE"):
        PINNED.write_text("".join(f"{line}\n" for line in (*pinned, *new)))
    else:
        assert not new, "If these are to be public for good, pin them with PIN_SURFACE=1:\n" + "\n".join(new)
