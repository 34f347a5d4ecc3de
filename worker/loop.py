"""The step loop, which every rank runs."""

from collections import deque

from shardstep.engine.core.messages import Plan, Report
from shardstep.engine.core.scheduler import Scheduler
from shardstep.engine.step.runner import Launched, ModelRunner
from shardstep.worker.control import Control
from shardstep.worker.link import DriverLink
from shardstep.worker.wire import Stop


class StepLoop:
    """With overlap, a step is committed only once the next has been launched, so the device need not wait."""

    def __init__(
        self, control: Control, scheduler: Scheduler, runner: ModelRunner, link: DriverLink | None, overlaps: bool
    ) -> None:
        self._control = control
        self._scheduler = scheduler
        self._runner = runner
        self._link = link  # Only rank 0 has one.
        self._overlaps = overlaps
        self._uncommitted: deque[tuple[Plan, Launched]] = deque()

    @property
    def _is_idle(self) -> bool:
        return self._scheduler.is_idle and not self._uncommitted

    def run(self) -> int:
        """Step until drained or aborted. Returns the number of the last step, which is the same on every rank."""
        while self._control.stop < (Stop.DRAIN if self._is_idle else Stop.ABORT):
            self.step()
        return self._control.step

    def step(self) -> None:
        """Advance every rank by one forward pass."""
        commands = self._control.exchange(self._scheduler.digest, self._is_idle)
        for command in commands:
            self._scheduler.apply(command)
        if self._control.stop is Stop.ABORT:
            return
        plan = self._scheduler.plan()
        if (started := self._scheduler.take_started()) and self._link:
            # Sent before any rank begins the step, so that the driver knows which requests to suspect if it crashes.
            self._link.send(Report(started, [], [], self._scheduler.load))
        self._control.confirm(self._scheduler.digest)
        self._uncommitted.append((plan, self._runner.launch(plan)))
        num_left_running = 1 if self._overlaps and plan.segments and not plan.is_awaited else 0
        while len(self._uncommitted) > num_left_running:
            oldest, collect = self._uncommitted.popleft()
            report = self._scheduler.commit(oldest, collect())
            if self._link and (oldest.segments or commands):
                self._link.send(report)
