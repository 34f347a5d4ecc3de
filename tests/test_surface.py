"""surface.txt is what users' programs may rely on. Add to it what becomes public; never change or remove a line."""

from pathlib import Path

from support.surface import describe


def test_the_public_surface_is_the_pinned_one(service):
    pinned, found = set(Path(__file__).with_name("surface.txt").read_text().splitlines()), set(describe(service))
    assert not pinned - found, "Gone or changed:\n" + "\n".join(sorted(pinned - found))
    assert not found - pinned, "If these are meant to be public for good, pin them:\n" + "\n".join(
        sorted(found - pinned)
    )
