"""Reference-counted pages, and the index that finds a full page by the prefix it ends."""

from collections import OrderedDict
from collections.abc import Sequence

Prefix = tuple[int, bytes]
"""A layer group, and the hash of the tokens up to the end of a page."""


class PagePool:
    """Hands out numbers of pages, or of slots for recurrent states. A page is in use, kept for prefix hits, or empty.

    An empty page that has been used before goes out first, since its memory is touched already; then one never used;
    then the kept page that has gone unused longest. Nothing here grows with pages that were never used.
    """

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self._num_touched = 0
        self._references: dict[int, int] = {}
        self._empty: list[int] = []
        self._kept: OrderedDict[int, None] = OrderedDict()
        self._page_of_prefix: dict[Prefix, int] = {}
        self._prefix_of_page: dict[int, Prefix] = {}

    @property
    def num_in_use(self) -> int:
        return len(self._references)

    @property
    def num_free(self) -> int:
        return self.num_pages - len(self._references)

    def count_idle(self, pages: Sequence[int]) -> int:
        """How many free pages it would take to share these."""
        return sum(page not in self._references for page in pages)

    def is_private(self, page: int) -> bool:
        """Whether its one user may overwrite it."""
        return self._references[page] == 1 and page not in self._prefix_of_page

    def allocate(self) -> int:
        """Take a page for writing. The caller has checked `num_free`."""
        if self._empty:
            page = self._empty.pop()
        elif self._num_touched < self.num_pages:
            page = self._num_touched
            self._num_touched += 1
        else:
            page, _ = self._kept.popitem(last=False)
            del self._page_of_prefix[self._prefix_of_page.pop(page)]
        self._references[page] = 1
        return page

    def share(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._kept.pop(page, None)
            self._references[page] = self._references.get(page, 0) + 1

    def release(self, pages: Sequence[int]) -> None:
        # Last page first, so that a prefix outlives the pages that are useless without it.
        for page in reversed(pages):
            self._references[page] -= 1
            if self._references[page]:
                continue
            del self._references[page]
            if page in self._prefix_of_page:
                self._kept[page] = None
            else:
                self._empty.append(page)

    def publish(self, prefix: Prefix, page: int) -> int:
        """Offer a full page to other sequences, unless an equal one is on offer. Returns the one that is."""
        published = self._page_of_prefix.setdefault(prefix, page)
        self._prefix_of_page[published] = prefix
        return published

    def forget(self, prefix: Prefix) -> None:
        """Make the page of that prefix empty, if it is only kept."""
        if (page := self._page_of_prefix.get(prefix, -1)) in self._kept:
            del self._kept[page], self._page_of_prefix[prefix], self._prefix_of_page[page]
            self._empty.append(page)

    def find(self, prefix: Prefix) -> int | None:
        return self._page_of_prefix.get(prefix)
