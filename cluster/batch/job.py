"""A batch job from start to end: whether it begins or resumes, and its rows on their way through a pool."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from shardstep.cluster.api.errors import InvalidOption, ShardstepError, Unavailable
from shardstep.cluster.api.sampling import Sampling
from shardstep.cluster.batch.inputs import Survey, read_input
from shardstep.cluster.batch.lines import LineWriter
from shardstep.cluster.batch.locations import Location, check_target, explaining, find_shards
from shardstep.cluster.batch.lock import locked
from shardstep.cluster.batch.order import group_for_hits
from shardstep.cluster.batch.outputs import Growing, Output, Whole, is_parquet
from shardstep.cluster.batch.progress import Progress, Totals
from shardstep.cluster.batch.rows import Row, RowReader
from shardstep.cluster.batch.running import run_rows
from shardstep.cluster.batch.spool import Spool
from shardstep.cluster.batch.state import Journal, Manifest
from shardstep.cluster.models.files import ModelFiles
from shardstep.cluster.options import OPTIONS, Options

if TYPE_CHECKING:
    from shardstep.cluster.pool import Pool

logger = logging.getLogger(__name__)

# The others change no result under `exact`, so a job can resume at another tp or with more replicas.
_DECISIVE_OPTIONS = ("dtype", "device", "attention", "exact", "compile", "max_context", "logits_processors")


@dataclass(frozen=True)
class Order:
    """What the command line asks for."""

    source: str
    target: str
    options: Options
    sampling: Sampling
    prompt_field: str | None = None
    as_chat: bool = False
    overwrite: bool = False


def run_job(order: Order, open_pool: Callable[[], AbstractContextManager["Pool"]]) -> Totals:
    """Nothing that exists is changed until the input has been read and, if a row needs it, the pool has started."""
    target = Location.of(order.target)
    shards = find_shards(Location.of(order.source), target)
    check_target(target, shards)
    with ExitStack() as stack:
        folder, spool = target.extended(".resume"), stack.enter_context(closing(Spool()))
        with explaining("write", target):
            check_lock = stack.enter_context(locked(folder, target))
        reader = RowReader(replace(order.sampling, seed=None), order.prompt_field, order.as_chat)
        survey = read_input(shards, reader, spool)
        if survey.has_openai and is_parquet(target):
            raise InvalidOption(f"OpenAI's batch lines are answered in JSON Lines, so {target.name} cannot be Parquet.")
        with explaining("resume", target):
            job = _Job(order, target, folder, spool, Journal(folder, check_lock), survey)
        pool = stack.enter_context(open_pool()) if job.totals.done < spool.num_rows else None
        with job.writing():
            check_lock()
            job.begin()
            if pool:
                job.run(pool)
            check_lock()
            job.finish()
        return job.totals


class _Job:
    def __init__(
        self, order: Order, target: Location, folder: Location, spool: Spool, journal: Journal, survey: Survey
    ) -> None:
        self.totals = Totals(spool.num_rows)
        self._order, self._target, self._folder = order, target, folder
        self._spool, self._journal, self._survey = spool, journal, survey
        kind = Growing if target.is_local and not is_parquet(target) else Whole
        self._output: Output = kind(target, folder, spool, journal)
        self._manifest = Manifest(survey.digest, _settings(order))
        if order.sampling.seed is not None:
            self._manifest.seed = order.sampling.seed
        self._is_new = order.overwrite or not self._resume()

    @contextmanager
    def writing(self) -> Iterator[None]:
        without = ", without --overwrite," if self._order.overwrite else ""
        advice = f" The finished rows are kept: run the same command again{without} to resume."
        with explaining("write", self._target, advice), closing(self._output):
            try:
                yield
            except (KeyboardInterrupt, Unavailable):
                logger.error("%s", f"Stopped after {self.totals.done:,} of {self.totals.rows:,} rows.{advice}")
                raise

    def begin(self) -> None:
        if self._is_new:
            if not self._order.overwrite and self._target.size():
                raise ShardstepError(f"{self._target.name} was written by something else while the model was loading.")
            # In this order, so that after a kill no old row can pass for one of the new job.
            with suppress(FileNotFoundError):
                self._folder.fs.rm_file(f"{self._folder.path}/job.json")
            self._journal.remove()
            if self._target.size() is not None and isinstance(self._output, Whole):
                self._target.fs.rm_file(self._target.path)
        self._output.open()
        if self._is_new:
            self._manifest.write(self._folder)

    def run(self, pool: "Pool") -> None:
        totals, options = self.totals, self._order.options
        writer = LineWriter(pool, self._manifest.created, self._survey.has_openai and not self._survey.has_own)
        rows = group_for_hits(map(self._seeded, self._spool.rows(self._output.num_written)))
        has_warned = False
        with (
            closing(Progress(totals)) as progress,
            closing(run_rows(pool, rows, 2 * options.replicas * options.max_batch_requests)) as tasks,
        ):
            for task in tasks:
                if task:
                    results = [result for _, result in sorted(task.results.items())]
                    self._output.add(task.place, writer.write(task.row, results, self._manifest.seed_of(task.place)))
                    error = next((result.error for result in results if result.error), None)
                    totals.computed += 1
                    totals.failed += error is not None
                    totals.tokens += sum(result.usage.completion_tokens for result in results)
                    if error and not has_warned:
                        logger.warning(
                            "Line %d of %s is the first to fail: %s", task.row.line, task.row.source, error.message
                        )
                        has_warned = True
                self._journal.tick()
                progress.show()

    def finish(self) -> None:
        self._output.finish(self._manifest, self.totals.failed)

    def _resume(self) -> bool:
        """False if there is nothing to resume, and so nothing to lose."""
        target, has_output = self._target, bool(self._target.size())
        if not has_output and self._journal.is_empty:
            return False
        if (stored := Manifest.read(self._folder)) is None:
            if has_output:
                raise ShardstepError(f"{target.name} exists, with no job to resume. Add --overwrite to replace it.")
            return False
        if changes := stored.differences(self._manifest):
            raise ShardstepError(
                f"{(target if has_output else self._folder).name} belongs to another job: {'; '.join(changes)}. Give "
                "another output, or add --overwrite to start again."
            )
        if stored.finished and not has_output:
            stored.finished = None
        self._manifest, totals = stored, self.totals
        totals.failed = self._output.recover(stored)
        totals.reused = num_written = self._output.num_written
        for place, text, fields in self._journal.replay():
            if num_written <= place < totals.rows and self._spool.add_result(place, text):
                totals.reused += 1
                totals.failed += fields["error"] is not None
        if totals.reused < totals.rows:
            logger.info("%s", f"Resuming with {totals.reused:,} of {totals.rows:,} rows finished.")
        return True

    def _seeded(self, pair: tuple[int, Row]) -> tuple[int, Row]:
        place, row = pair
        if row.sampling.seed is None:
            row.sampling = replace(row.sampling, seed=self._manifest.seed_of(place))
        return pair


def _settings(order: Order) -> dict[str, Any]:
    options = order.options
    assert options.model
    settings = {name: value for name in _DECISIVE_OPTIONS if (value := getattr(options, name)) != OPTIONS[name].default}
    settings |= vars(order.sampling) | {"prompt_field": order.prompt_field, "chat": order.as_chat or None}
    settings["model"] = ModelFiles(options.model, options.revision, options.trust_remote_code).identify()
    # Through JSON, so that they compare equal to the stored ones.
    return dict(json.loads(json.dumps({name: value for name, value in settings.items() if value is not None})))
