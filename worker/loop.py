"""The step loop, which every rank runs."""

from collections import deque
from typing import Protocol

from shardstep.engine.core.messages import Command, Plan, Report
from shardstep.engine.core.scheduler import Scheduler
from shardstep.engine.step.runner import Launched, ModelRunner
from shardstep.worker.changes import Answer, Become, ChangeAdapters, CheckWeights, GroupCommand
from shardstep.worker.control import Control
from shardstep.worker.link import DriverLink
from shardstep.worker.wire import Stop


class Stepped(Protocol):
    """What the loop steps. `become` may replace the scheduler and the runner."""

    scheduler: Scheduler
    runner: ModelRunner

    @property
    def is_asleep(self) -> bool: ...
    def check(self, command: CheckWeights) -> Answer: ...
    def become(self, state: Become) -> Answer: ...
    def change_adapters(self, command: ChangeAdapters) -> Answer: ...


class StepLoop:
    """With overlap, a step is committed only once the next has been launched, so the device need not wait."""

    def __init__(self, control: Control, session: Stepped, link: DriverLink | None, overlaps: bool) -> None:
        self._control = control
        self._session = session
        self._link = link  # Only rank 0 has one.
        self._overlaps = overlaps
        self._uncommitted: deque[tuple[Plan, Launched]] = deque()
        self._unapplied: deque[Command | GroupCommand] = deque()

    @property
    def _is_idle(self) -> bool:
        return self._session.is_asleep or (self._session.scheduler.is_idle and not self._uncommitted)

    def run(self) -> int:
        """Step until drained or aborted. Returns the number of the last step, which is the same on every rank."""
        while self._control.stop < (Stop.DRAIN if self._is_idle else Stop.ABORT):
            self.step()
        return self._control.step

    def step(self) -> None:
        """Advance every rank by one forward pass."""
        session = self._session
        commands = self._control.exchange(session.scheduler.digest, self._is_idle and not self._unapplied)
        if self._control.stop is Stop.ABORT:
            return
        self._unapplied += commands
        self._apply_commands()
        if session.is_asleep:
            return
        scheduler = session.scheduler
        plan = scheduler.plan()
        if started := scheduler.take_started():
            # Sent before any rank begins the step, so that the driver knows which requests to suspect if it crashes.
            self._send(Report(started, [], [], scheduler.load))
        self._control.confirm(scheduler.digest)
        self._uncommitted.append((plan, session.runner.launch(plan)))
        self._commit(1 if self._overlaps and plan.segments and not plan.is_awaited else 0, bool(commands))

    def _commit(self, num_left_running: int, reports_empty_steps: bool) -> None:
        while len(self._uncommitted) > num_left_running:
            oldest, collect = self._uncommitted.popleft()
            report = self._session.scheduler.commit(oldest, collect())
            if oldest.segments or reports_empty_steps:
                self._send(report)

    def _apply_commands(self) -> None:
        """A change waits for the requests before it, such as a new group's probe, and holds up later commands."""
        while self._unapplied and (self._is_idle or not isinstance(self._unapplied[0], Become)):
            command = self._unapplied.popleft()
            if isinstance(command, Become):
                self._send(self._session.become(command))
            elif isinstance(command, CheckWeights):
                self._send(self._session.check(command))
            elif isinstance(command, ChangeAdapters):
                self._commit(0, reports_empty_steps=False)  # Binding ops may capture graphs, which runs steps.
                answer = self._session.change_adapters(command)
                if command.serial:
                    self._send(answer)
            else:
                self._session.scheduler.apply(command)

    def _send(self, message: Report | Answer) -> None:
        if self._link:
            self._link.send(message)
