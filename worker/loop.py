"""The step loop, which every rank runs."""

from dataclasses import dataclass

from shardstep.engine.core.scheduler import Scheduler
from shardstep.engine.runner import Runner
from shardstep.worker.control import Control
from shardstep.worker.link import DriverLink
from shardstep.worker.wire import Stop


@dataclass(frozen=True)
class StepLoop:
    control: Control
    scheduler: Scheduler
    runner: Runner
    link: DriverLink | None
    """Only rank 0 has one."""

    def run(self) -> int:
        """Step until drained or aborted. Returns the number of the last step, which is the same on every rank."""
        while self.control.stop < (Stop.DRAIN if self.scheduler.is_idle else Stop.ABORT):
            self.step()
        return self.control.step

    def step(self) -> None:
        """Advance every rank by one forward pass."""
        commands = self.control.exchange(self.scheduler.digest, self.scheduler.is_idle)
        for command in commands:
            self.scheduler.apply(command)
        if self.control.stop is Stop.ABORT:
            return
        plan = self.scheduler.plan()
        self.control.confirm(self.scheduler.digest)
        report = self.scheduler.commit(plan, self.runner.execute(plan))
        if self.link and (plan.segments or commands):
            self.link.send(report)
