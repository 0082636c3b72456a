"""The control flow of a stage: blocks, loops and retries.

After a restart the same code runs from the top. It replays every condition and outcome from the journal, and
so arrives where it was, with the same variables.
"""

import asyncio
import time
from collections import ChainMap
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from edgecore.store.interface import Storage
from edgecore.tasks.attempts import AttemptRunner, registered_value, reportable_error
from edgecore.tasks.journal import AttemptOutcome, BlockCondition, Journal, LoopItems
from edgecore.tasks.progress import StageProgress
from edgecore.tasks.rendering import Renderer, RenderError
from proto.tasklang.steps import MAX_LOOP_ITEMS, Block, OnInterrupt, Stage, Step, Task, tasks_in
from proto.work.runs import Attempt, TaskPhase, TaskReport

_MAX_INTERRUPTIONS = 10  # per task; otherwise a task that reboots the device would retry for ever
_UNREACHED = AttemptOutcome((0, 0, 0), 0.0, skipped=True)


class StageExecutor:
    """Each method that runs steps returns the cause of their failure, or an empty string."""

    def __init__(
        self,
        journal: Journal,
        renderer: Renderer,
        store: Storage,
        progress: StageProgress,
        unpaused: asyncio.Event,
        initial_variables: dict[str, Any],
    ) -> None:
        self.assigned_variables = dict(journal.variables)  # by `register` and `set_fact`
        self._journal = journal
        self._renderer = renderer
        self._attempts = AttemptRunner(journal, renderer, store)
        self._progress = progress
        self._unpaused = unpaused
        self._initial_variables = initial_variables

    async def run(self, steps: Stage) -> str:
        for index, step in enumerate(steps):
            if failure := await (self._task(step) if isinstance(step, Task) else self._block(step)):
                self._skip(steps[index + 1 :])
                return failure
        return ""

    def _skip(self, steps: Iterable[Step]) -> None:
        for task in tasks_in(steps):
            self._progress.set(task.number, TaskReport(TaskPhase.SKIPPED))
            if task.register:
                results: dict[str, Any] = {} if task.loop is None else {"results": []}
                self.assigned_variables.setdefault(task.register, registered_value(_UNREACHED) | results)

    async def _block(self, block: Block) -> str:
        entered = await self._enter(block)
        if not entered.holds:
            self._skip([block])
            if not entered.error:
                return ""
            now = time.time()
            report = TaskReport(TaskPhase.FAILED, attempts=(Attempt(now, now, entered.error),))
            self._progress.set(next(tasks_in([block])).number, report)
            return f"{block.path}: {entered.error}"
        failure = await self.run(block.block)
        if failure and block.rescue:
            if not (failure := await self.run(block.rescue)):
                for task in tasks_in(block.block):
                    if (report := self._progress.tasks[task.number]).phase == TaskPhase.FAILED:
                        self._progress.set(task.number, replace(report, rescued=True))
        else:
            self._skip(block.rescue)
        late_failure = await self.run(block.always)
        return failure or late_failure

    async def _enter(self, block: Block) -> BlockCondition:
        if not block.when:
            return BlockCondition(block.path, holds=True)
        if (entered := self._journal.entered.get(block.path)) is None:
            await self._wait_while_paused()
            try:
                entered = BlockCondition(
                    block.path, await self._renderer.all_true(block.when, self._variables())
                )
            except RenderError as fault:
                strictest = max(tasks_in([block]), key=lambda task: task.no_log)
                entered = BlockCondition(
                    block.path, holds=False, error=reportable_error(strictest, f"when: {fault}")
                )
            self._journal.append(entered)
        return entered

    async def _task(self, task: Task) -> str:
        journal, first = self._journal, (task.number, 0, 0)
        if not (first in journal.started or first in journal.outcomes or task.number in journal.looped):
            await self._wait_while_paused()
        looped = await self._items(task)
        outcomes: list[AttemptOutcome]
        if looped.error:
            now = time.time()
            outcomes, attempts = [], [Attempt(now, now, looped.error)]
        else:
            outcomes, attempts = await self._run_with_retries(task, looped.items)
        error = attempts[-1].error if attempts else ""
        skipped = not error and all(outcome.skipped for outcome in outcomes)
        shown = _representative(outcomes)
        if task.register:
            value = registered_value(shown) | {"failed": bool(error), "skipped": skipped}
            if task.loop is not None:
                pairs = zip(outcomes, looped.items, strict=True)
                value["results"] = [registered_value(outcome) | {"item": item} for outcome, item in pairs]
            self.assigned_variables[task.register] = value
        if skipped:
            self._progress.set(task.number, TaskReport(TaskPhase.SKIPPED))
        elif error:
            self._report_task(
                task, TaskPhase.IGNORED if task.ignore_error else TaskPhase.FAILED, attempts, shown
            )
        else:
            self._report_task(task, TaskPhase.SUCCESS, attempts, shown)
        return f"{task.path} ({task.name}): {error}" if error and not task.ignore_error else ""

    async def _items(self, task: Task) -> LoopItems:
        if task.loop is None:
            return LoopItems(task.number, [None])
        if (looped := self._journal.looped.get(task.number)) is None:
            looped = await self._render_loop(task)
            self._journal.append(looped)
        return looped

    async def _render_loop(self, task: Task) -> LoopItems:
        try:
            items = await self._renderer.render(task.loop, self._variables())
        except RenderError as fault:
            error = "" if await self._is_ruled_out(task) else f"loop: {fault}"
        else:
            if not isinstance(items, list):
                error = f"loop: it gives a {type(items).__name__}, not a list"
            elif len(items) > MAX_LOOP_ITEMS:
                error = f"loop: it gives {len(items):,} items, and the limit is {MAX_LOOP_ITEMS:,}"
            else:
                return LoopItems(task.number, items)
        return LoopItems(task.number, [], reportable_error(task, error))

    async def _is_ruled_out(self, task: Task) -> bool:
        """So that `when: dirs is defined` can guard a loop over `dirs`."""
        try:
            return bool(task.when) and not await self._renderer.all_true(task.when, self._variables())
        except RenderError:
            return False

    async def _run_with_retries(
        self, task: Task, items: list[Any]
    ) -> tuple[list[AttemptOutcome], list[Attempt]]:
        """Each retry runs only the items that have not succeeded yet."""
        outcomes: dict[int, AttemptOutcome] = {}
        attempts: list[Attempt] = []
        interruptions = 0

        def key(index: int) -> tuple[int, int, int]:
            return task.number, index, outcomes[index].key[2] + 1 if index in outcomes else 0

        def begin(index: int) -> None:
            attempts.append(Attempt(self._journal.started.get(key(index)) or time.time()))
            self._report_task(task, TaskPhase.RUNNING, attempts, _representative(outcomes.values()))

        due = list(range(len(items)))
        for retry in range(task.retries + 1):
            if not due:
                break
            if retry and task.delay_seconds and key(due[0]) not in self._journal.started:
                self._report_task(task, TaskPhase.RUNNING, attempts, _representative(outcomes.values()))
                await self._journal.sync()
                await asyncio.sleep(task.delay_seconds)
            begin(due[0])
            failed = False
            for index in due:
                while True:
                    variables = self._variables().new_child(
                        {} if task.loop is None else {"item": items[index]}
                    )
                    outcome = outcomes[index] = await self._attempts.outcome(
                        task, key(index), variables, last=index == due[-1], after_failure=failed
                    )
                    interruptions += outcome.interrupted
                    again = task.on_interrupt == OnInterrupt.RETRY and interruptions < _MAX_INTERRUPTIONS
                    if not (outcome.interrupted and again):
                        break
                    attempts[-1] = replace(attempts[-1], ended=outcome.at, error=outcome.error)
                    begin(index)
                if outcome.error:
                    failed = True
                else:
                    self.assigned_variables |= outcome.facts
            error = _error(task, list(outcomes.values()))
            attempts[-1] = replace(attempts[-1], ended=outcomes[due[-1]].at, error=error)
            due = [index for index in due if outcomes[index].error and not outcomes[index].final]
        return list(outcomes.values()), attempts

    def _report_task(
        self, task: Task, phase: TaskPhase, attempts: list[Attempt], shown: AttemptOutcome
    ) -> None:
        stdout, stderr = ("", "") if task.no_log else (shown.stdout, shown.stderr)
        report = TaskReport(phase, len(attempts) - 1, tuple(attempts), stdout, stderr, shown.rc)
        self._progress.set(task.number, report)

    async def _wait_while_paused(self) -> None:
        if not self._unpaused.is_set():
            await self._journal.sync()
            await self._unpaused.wait()

    def _variables(self) -> ChainMap[str, Any]:
        """A view, since a copy for each item of a loop would grow with the number of variables."""
        return ChainMap(self.assigned_variables, self._initial_variables)


def _representative(outcomes: Iterable[AttemptOutcome]) -> AttemptOutcome:
    """The item whose output stands for a loop: the first that failed, or else the last that ran."""
    ran = [outcome for outcome in outcomes if not outcome.skipped]
    return next((outcome for outcome in ran if outcome.error), ran[-1] if ran else _UNREACHED)


def _error(task: Task, outcomes: list[AttemptOutcome]) -> str:
    failed = [outcome for outcome in outcomes if outcome.error]
    if not failed or task.loop is None:
        return failed[0].error if failed else ""
    return (
        f"{len(failed)} of {len(outcomes)} items failed, first item {failed[0].key[1] + 1}: {failed[0].error}"
    )
