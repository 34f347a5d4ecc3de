"""A batch job from start to end: whether it begins or resumes, and its rows on their way through a pool."""

import json
import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import Any

from shardstep.cluster.api.errors import InvalidOption, ShardstepError, Unavailable
from shardstep.cluster.api.options import OPTIONS, read_text
from shardstep.cluster.api.results import Result
from shardstep.cluster.batch.adapters import JobAdapters
from shardstep.cluster.batch.inputs import read_input
from shardstep.cluster.batch.job_model import JobModel
from shardstep.cluster.batch.lines import LineWriter, is_line_of
from shardstep.cluster.batch.locations import Location, check_target, explaining
from shardstep.cluster.batch.lock import locked
from shardstep.cluster.batch.migration import (
    DATA_IN_FORMAT_1,
    Format1Reader,
    confirming_flags,
    refuse_newer_files,
    with_implied_flags,
)
from shardstep.cluster.batch.order import order_for_prefix_hits
from shardstep.cluster.batch.outputs import AppendedOutput, AtomicOutput, JobOutput, is_parquet
from shardstep.cluster.batch.progress import Progress, Totals
from shardstep.cluster.batch.rows import Row, RowReader
from shardstep.cluster.batch.running import run_rows
from shardstep.cluster.batch.shards import InputShard, find_shards
from shardstep.cluster.batch.spec import JobSpec
from shardstep.cluster.batch.spool import Spool
from shardstep.cluster.batch.state import Journal, Manifest
from shardstep.cluster.driver import Driver

logger = logging.getLogger(__name__)

# These options may not change when a job resumes. The others, such as tp, change no result under `exact`.
_DECISIVE_OPTIONS = (
    "dtype",
    "device",
    "attention",
    "exact",
    "compile",
    "max_context",
    "logits_processors",
    "config_overrides",
    "cache_dtype",
    "quantize",
)
_DECISIVE_FILES = ("chat_template", "response_template")  # These options name files, which may move but not change.


def run_job(spec: JobSpec, open_pool: Callable[[], AbstractContextManager[Driver]]) -> Totals:
    """Nothing that exists is changed until the input has been read and, if a row needs it, the pool has started."""
    target = Location.of(spec.target)
    shards = find_shards(Location.of(spec.source), target)
    check_target(target, [shard.location for shard in shards])
    with ExitStack() as stack:
        folder, spool = target.extended(".resume"), stack.enter_context(closing(Spool()))
        with explaining("write", target):
            check_lock = stack.enter_context(locked(folder, target))
        with explaining("resume", target):
            job = _Job(spec, shards, target, spool, Journal(folder, check_lock))
        driver = stack.enter_context(open_pool()) if job.totals.done < spool.num_rows else None
        job.complete(driver, check_lock)
        return job.totals


class _Job:
    """Making one reads the input and recovers the rows of earlier runs. Only `complete` writes."""

    def __init__(
        self, spec: JobSpec, shards: list[InputShard], target: Location, spool: Spool, journal: Journal
    ) -> None:
        self._target, self._folder, self._spool, self._journal = target, journal.folder, spool, journal
        kind = AppendedOutput if target.is_local and not is_parquet(target) else AtomicOutput
        self._output: JobOutput = kind(target, spool, journal)
        stored = None if spec.overwrite else self._read_stored()
        if stored and stored.began_in_format == 1:
            spec = replace(spec, flags=with_implied_flags(spec.flags))
        self._spec, self._is_new = spec, stored is None
        defaults = replace(spec.sampling, seed=None)
        self._old_reader = Format1Reader(defaults, spec.flags, shards) if stored and stored.rows is None else None
        if stored and self._old_reader:
            stored.settings = confirming_flags(spec.flags, shards) | stored.settings
        data_columns = DATA_IN_FORMAT_1 if stored and stored.began_in_format == 1 else ()
        reader = self._old_reader or RowReader(defaults, spec.flags, data_columns)
        self._input = read_input(shards, reader, spool)
        if stored and stored.rows and not stored.knows_tools and (reader.has_read_tools or self._input.has_openai_rows):
            stored.rows = self._input.rows_digest  # Such rows were read in another shape then, or failed.
        if self._input.has_openai_rows and is_parquet(target):
            raise InvalidOption(f"OpenAI's batch lines are answered in JSON Lines, so {target.name} cannot be Parquet.")
        self.totals, self._model = Totals(spool.num_rows), JobModel(spec.options)
        self._adapters = JobAdapters(spec.options.adapters, spec.sampling.adapter)
        settings = _settings(spec) | self._adapters.settings
        self._manifest = Manifest(self._input.bytes_digest, self._input.rows_digest, settings, knows_tools=True)
        if spec.sampling.seed is not None:
            self._manifest.seed = spec.sampling.seed
        if stored:
            self._resume(stored)

    def complete(self, driver: Driver | None, check_lock: Callable[[], None]) -> None:
        """`driver` is None if no row is left to compute."""
        if driver:  # The files may have changed since the job looked at them, so what the pool loaded counts.
            self._manifest.model = self._model.record(driver.layout.model.identity)
            self._adapters.check_unchanged()
        without = ", without --overwrite," if self._spec.overwrite else ""
        advice = f" The finished rows are kept: run the same command again{without} to resume."
        with explaining("write", self._target, advice), ExitStack() as cleanup:
            try:
                check_lock()
                if self._is_new:
                    self._discard_old_state()
                self._output.open(cleanup)
                if driver:
                    self._manifest.write(self._folder)
                    self._compute(driver)
                check_lock()
                self._output.finish(self._manifest, self.totals.failed)
                self._journal.clear()
            except (KeyboardInterrupt, Unavailable):
                logger.error("%s", f"Stopped after {self.totals.done:,} of {self.totals.rows:,} rows.{advice}")
                raise

    def _discard_old_state(self) -> None:
        if not self._spec.overwrite and self._target.size():
            raise ShardstepError(f"{self._target.name} was written by something else while the model was loading.")
        # The old manifest goes first, so that after a kill no old row can pass for one of the new job.
        self._folder.extended("/job.json").remove()
        self._journal.clear()

    def _compute(self, driver: Driver) -> None:
        writer = LineWriter(driver, self._manifest.created, self._input.is_all_openai, self._manifest.knows_tools)
        rows = order_for_prefix_hits(self._remaining_rows((*driver.served_names, driver.model_name)))
        max_open = 2 * self._spec.options.replicas * self._spec.options.max_batch_requests
        with closing(Progress(self.totals)) as progress, closing(run_rows(driver, rows, max_open)) as finished_rows:
            for finished in finished_rows:
                if finished:
                    self._store(writer, *finished)
                self._journal.upload_if_due()
                progress.show()

    def _remaining_rows(self, model_names: Collection[str]) -> Iterator[tuple[int, Row]]:
        for place, row in self._spool.rows(self._output.num_written):
            if row.sampling.seed is None:
                row.sampling = replace(row.sampling, seed=self._manifest.seed_of(place))
            if row.call and (adapter := self._adapters.choose(row.call.model, model_names)):
                row.sampling = replace(row.sampling, adapter=adapter)
            yield place, row

    def _store(self, writer: LineWriter, place: int, row: Row, results: list[Result]) -> None:
        text = writer.write(row, results, self._manifest.seed_of(place))
        self._output.add(place, text)
        self.totals.add(fields := json.loads(text))
        self.totals.computed += 1
        self.totals.tokens += sum(result.usage.completion_tokens for result in results)
        if fields["error"] and self.totals.failed == 1:
            cause = fields["error"]["message"].removeprefix(f"{row.where}: ")
            logger.warning("%s is the first to fail: %s", row.where, cause)

    def _read_stored(self) -> Manifest | None:
        """The manifest of the job to resume, or None if no earlier run has stored a row."""
        has_output = bool(self._target.size())
        stored = Manifest.read(self._folder) if has_output or self._journal.files() else None
        if stored is None and has_output:
            raise ShardstepError(f"{self._target.name} exists, with no job to resume. Add --overwrite to replace it.")
        if stored and not has_output:
            stored.finished = None
        return stored

    def _resume(self, stored: Manifest) -> None:
        if changes := [*stored.differences(self._manifest), *self._model.changes_since(stored.model)]:
            raise ShardstepError(
                f"{(self._target if self._target.size() else self._folder).name} belongs to another job: "
                f"{'; '.join(changes)}. Give another output, or add --overwrite to start again."
            )
        totals = self.totals
        for place, fields in enumerate(self._output.recover(stored)):
            self._reuse(place, fields)
        for place, text, fields in self._journal.replay():
            if place >= self._output.num_written and self._spool.add_result(place, text):
                self._reuse(place, fields)
        if totals.reused < totals.rows:
            if stored.finished:
                raise self._refuse_rows(f"it has {totals.reused:,} rows, and the input has {totals.rows:,}")
            if self._old_reader and self._old_reader.difference:
                raise self._refuse_rows(self._old_reader.difference)
            refuse_newer_files(stored.model, self._model.files, stored.created)
            logger.info("%s", f"Resuming with {totals.reused:,} of {totals.rows:,} rows finished.")
            if self._old_reader:
                logger.warning(
                    "An earlier release began this job. The remaining rows get this release's answers, which can "
                    'differ: see "Answers that change" in the changelog.'
                )
        self._manifest = replace(stored, rows=self._input.rows_digest)

    def _reuse(self, place: int, fields: dict[str, Any]) -> None:
        row = self._spool.row(place)
        if row is None or not is_line_of(row, fields):
            raise self._refuse_rows(f"its line {place + 1} is not the result of that row of the input")
        if self._old_reader:
            self._old_reader.compare(row, fields)
        self.totals.add(fields)
        self.totals.reused += 1

    def _refuse_rows(self, how: str) -> ShardstepError:
        if not self._old_reader:
            return self._output.changed(how)
        return ShardstepError(
            f"{self._target.name} was begun by an earlier release, which read the input differently: {how}. Finish "
            "the job with that release, give another output, or add --overwrite to start again."
        )


def _settings(spec: JobSpec) -> dict[str, Any]:
    options = spec.options
    settings = {name: value for name in _DECISIVE_OPTIONS if (value := getattr(options, name)) != OPTIONS[name].default}
    for name in _DECISIVE_FILES:
        if path := getattr(options, name):
            text = read_text(Path(path).expanduser(), name.replace("_", " "))
            settings[name] = f"a file with the digest {sha256(text.encode()).hexdigest()[:16]}"
    settings |= vars(spec.sampling) | vars(spec.flags)
    # The settings go through JSON, so that they compare equal to the stored ones.
    return dict(json.loads(json.dumps({name: value for name, value in settings.items() if value is not None})))
