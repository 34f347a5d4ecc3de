"""Running rows on a pool. A row is one request, except for an OpenAI line with several prompts."""

from collections import defaultdict
from collections.abc import Generator, Iterable
from contextlib import closing
from functools import partial

from shardstep.cluster.api.errors import InvalidRequest, Unavailable
from shardstep.cluster.api.frontend import Frontend
from shardstep.cluster.api.handle import Handle
from shardstep.cluster.api.results import Result
from shardstep.cluster.api.submitting import submit_all
from shardstep.cluster.batch.rows import Row


def run_rows(
    frontend: Frontend, rows: Iterable[tuple[int, Row]], max_open: int
) -> Generator[tuple[int, Row, list[Result]] | None, None, None]:
    """Yield each row as it finishes, and None now and then. If the pool fails, `Unavailable` is raised."""

    def submit(row: Row, index: int) -> Handle:
        if row.error:
            raise InvalidRequest(row.error)
        return frontend.submit(row.prompts[index], row.sampling)

    requests = (((place, row, i), partial(submit, row, i)) for place, row in rows for i in range(row.num_requests))
    results: dict[int, dict[int, Result]] = defaultdict(dict)
    with closing(submit_all(requests, max_open)) as ended:
        for item in ended:
            if item is None:
                yield None
                continue
            (place, row, index), result = item
            if result.error and result.error.code == Unavailable.code:
                raise Unavailable(result.error.message)
            results[place][index] = result
            if len(results[place]) == row.num_requests:
                yield place, row, [each for _, each in sorted(results.pop(place).items())]
